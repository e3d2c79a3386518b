"""Decides a condition on positions for a whole tile at once, from the tile's first and last position on each axis."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from opgen.ir import build, dtypes
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, walk
from opgen.passes import terms

Span = tuple[Node, Node]  # the least and the greatest value


class Verdict(NamedTuple):
    """Both are safe: `always` may miss a tile in which the condition holds throughout, and `ever` may name too many."""

    always: Node
    ever: Node


_UNKNOWN = Verdict(build.FALSE, build.TRUE)


def of_positions(condition: Node, axes: Collection[Axis]) -> bool:
    """Whether a condition varies along the axes, and only through integer arithmetic on positions."""
    varying = [node for node in terms.region(condition, axes) if not node.axes.isdisjoint(axes)]
    simple = ((node.op in POINTWISE or node.op is Op.IOTA) and not dtypes.is_float(node.dtype) for node in varying)
    return bool(varying) and all(simple)


def is_one_run(condition: Node, axis: Axis) -> bool:
    """Whether the positions along an axis at which a condition holds are sure to be consecutive."""

    def monotone(node: Node) -> bool:
        moving = [arg for arg in node.args if axis in arg.axes]
        steady = node.op in (Op.IOTA, Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.FLOORDIV, Op.LT, Op.LE, Op.NOT)
        return axis not in node.axes or (steady and len(moving) <= 1 and all(map(monotone, moving)))

    return all(map(monotone, terms.conjuncts(condition)))


def decide(condition: Node, tile: Mapping[Axis, Span]) -> Verdict:
    spans: dict[Node, Span | None] = {}
    verdicts: dict[Node, Verdict] = {}
    unwrapped = []  # integers wrap around, which leaves the ends of a short span out of order
    for node in walk([condition], lambda node: () if node.axes.isdisjoint(tile) else node.args):
        if node.axes.isdisjoint(tile):
            spans[node], verdicts[node] = (node, node), Verdict(node, node)
        elif node.dtype == "bool":
            verdicts[node] = _verdict(node, spans, verdicts)
        else:
            spans[node] = tile.get(node.into[0]) if build.direct_axis(node) else _span(node, spans)
        if node.op not in (Op.ADD, Op.SUB, Op.NEG) and not node.axes.isdisjoint(tile):
            wide = (span for arg in node.args if arg.bounds == dtypes.INT64 and (span := spans[arg]))
            unwrapped += [build.apply(Op.LE, *span) for span in wide if span[0] is not span[1]]
    (always, ever), sound = verdicts[condition], build.all_of(dict.fromkeys(unwrapped))
    return Verdict(build.all_of([always, sound]), build.any_of([ever, build.negate(sound)]))


def _span(node: Node, spans: Mapping[Node, Span | None]) -> Span | None:
    known = [span for arg in node.args if (span := spans.get(arg)) and arg.dtype == "int64"]
    if not known or len(known) < len(node.args):
        return None
    if node.op is Op.MUL and known[0][0] is known[0][1]:
        known.reverse()
    (a, b), (c, d) = known[0], known[-1]
    least, most = c.bounds or dtypes.INT64
    match node.op:
        case Op.ADD | Op.MAXIMUM | Op.MINIMUM:
            return build.apply(node.op, a, c), build.apply(node.op, b, d)
        case Op.SUB:
            return build.sub(a, d), build.sub(b, c)
        case Op.NEG:
            return build.neg(b), build.neg(a)
        case Op.ABS:
            nearest = build.apply(Op.MAXIMUM, build.apply(Op.MAXIMUM, a, build.neg(b)), 0)
            return nearest, build.apply(Op.MAXIMUM, b, build.neg(a))
        case Op.MUL if c is d and node.bounds != dtypes.INT64 and (least >= 0 or most <= 0):
            return (build.mul(a, c), build.mul(b, c)) if least >= 0 else (build.mul(b, c), build.mul(a, c))
        case Op.FLOORDIV if c is d:
            ends = [build.apply(Op.FLOORDIV, end, c) for end in (a, b)]
            return (
                (ends[0], ends[1]) if least >= 0 else (build.apply(Op.MINIMUM, *ends), build.apply(Op.MAXIMUM, *ends))
            )
        case Op.MOD if c is d and least > 0:
            one_period = build.equal(*(build.apply(Op.FLOORDIV, end, c) for end in (a, b)))
            low, high = (build.apply(Op.MOD, end, c) for end in (a, b))
            return build.where(one_period, low, 0), build.where(one_period, high, build.sub(c, 1))
    return None


def _verdict(node: Node, spans: Mapping[Node, Span | None], verdicts: Mapping[Node, Verdict]) -> Verdict:
    if node.op in (Op.AND, Op.OR):
        return Verdict(*(build.apply(node.op, *pair) for pair in zip(*(verdicts[arg] for arg in node.args))))
    if node.op is Op.NOT:
        return Verdict(*map(build.negate, reversed(verdicts[node.args[0]])))
    if node.op not in (Op.LT, Op.LE, Op.EQ) or node.args[0].dtype != "int64":
        return _UNKNOWN
    left, right = (spans[arg] for arg in node.args)
    if left is None or right is None:
        return _UNKNOWN
    (a, b), (c, d) = left, right
    if node.op is not Op.EQ:
        return Verdict(build.apply(node.op, b, c), build.apply(node.op, a, d))
    always = build.all_of([build.apply(Op.LE, b, c), build.apply(Op.LE, d, a)])
    return Verdict(always, build.all_of([build.apply(Op.LE, a, d), build.apply(Op.LE, c, b)]))
