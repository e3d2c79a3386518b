"""What the sweep needs to know about NaN and infinity in the forward, so that neither gets past a mask."""

import math
from collections.abc import Iterable

from opgen.ir import build, dtypes
from opgen.ir.graph import substitute
from opgen.ir.nodes import Axis, Node, Op, walk

# An infinity passes through these, and through the operands of a `where`.
_KEEP_INFINITY = frozenset(
    {Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.LOG, Op.LOG2, Op.LOG1P, Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.WHERE}
    | {Op.CAST, Op.NARROW, Op.STOP, Op.GATHER, Op.RESHAPE, Op.WINDOW}
    | {Op.REDUCE, Op.SCATTER, Op.SCAN, Op.TRACE, Op.FINAL}
)
# These take an infinity to a finite value, where their slope is 0.
_SATURATE = frozenset({Op.EXP, Op.EXP2, Op.EXPM1, Op.SIGMOID, Op.TANH, Op.SOFTPLUS, Op.ERF, Op.ERFC, Op.ATAN})
_KEEP_NAN = frozenset({Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.REDUCE}) | _SATURATE


def _through_infinity(node: Node) -> Iterable[Node]:
    carrying = (arg for arg in node.args if dtypes.is_float(arg.dtype) or arg.op is Op.SCAN)
    return list(carrying) if node.op in _KEEP_INFINITY else ()


def scalings(nodes: Iterable[Node]) -> set[tuple[Node, int]]:
    """Each product or quotient that scales logits which -inf may mask, with the number of the operand that scales.

    A masked logit has the cotangent 0, and would bring 0 * inf to that operand's gradient.
    """
    found = set()
    for node in walk((node.args[0] for node in nodes if node.op in _SATURATE), _through_infinity):
        for operand in {Op.MUL: (0, 1), Op.DIV: (1,)}.get(node.op, ()):
            scale, logits = node.args[operand], node.args[1 - operand]
            if scale.axes <= logits.axes and not scale.on_host and _may_be_masked(logits, scale):
                found.add((node, operand))
    return found


def _may_be_masked(logits: Node, scale: Node) -> bool:
    """A scale that is computed from the same input, as a norm's is, would not survive an infinity there anyway."""
    sources = [node for node in walk([logits], _through_infinity) if node.op in (Op.INPUT, Op.CONST)]
    if any(node.op is Op.CONST and math.isinf(node.attr) for node in sources):
        return True
    inputs = {node for node in sources if node.op is Op.INPUT and node.axes}
    return bool(inputs) and bool(inputs.difference(walk([scale])))


def holds_at_nan(guard: Node, value: Node) -> bool:
    """Whether a condition is sure to be true wherever `value` is NaN, as the one in a ReLU's gradient is."""
    nan = {value}  # a reduction is NaN along all of the axes that it drops, so also where its operand is
    for node in walk([guard]):
        if node.op in _KEEP_NAN and not nan.isdisjoint(node.args):
            nan.add(node)
    decided = {node: build.FALSE for node in walk([guard]) if node.op in (Op.LT, Op.LE, Op.EQ) and nan & set(node.args)}
    return substitute([guard], decided)[0] is build.TRUE


def somewhere(guard: Node, axes: frozenset[Axis]) -> Node:
    """any(guard) along the axes. Alternatives are taken one by one, so that a scatter's targets need not be visited."""
    parts = walk([guard], lambda node: node.args if node.op is Op.OR else ())
    found = []
    for part in (part for part in parts if part.op is not Op.OR):
        match part:
            case Node(op=Op.LT, args=(zero, Node(op=Op.SCATTER, args=(Node(op=Op.CAST) as ones, ids)) as counts)) if (
                build.is_const(zero, 0) and counts.attr == "sum" and ones.args[0].dtype == "bool"
            ):
                entries = axes.difference(counts.into).union(counts.over)
                if axes.issuperset(counts.into):
                    found.append(build.reduce("any", ones.args[0], entries))
                    continue
                if axes.isdisjoint(counts.into):
                    found.append(build.less(0, build.scatter(ones, ids, entries, counts.into)))
                    continue
        found.append(build.reduce("any", part, part.axes & axes))
    return build.any_of(found)
