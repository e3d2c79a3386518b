"""Rewrites of the forward, made before it is differentiated. Each removes a reduction, a select or an underflow."""

import dataclasses
import math

from opgen.autodiff.shifts import stop_cancelling_shifts
from opgen.ir import build, dtypes, permutations
from opgen.ir.graph import Graph, Names, inherit, substitute
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, volume, walk

LARGEST_PUSHED = 64  # nodes; gathers of gathers would otherwise copy a graph exponentially
SPARSEST_DENSE = 512  # entries of a product that tensor cores compute in the time that one gathered entry takes


def simplify(graph: Graph) -> Graph:
    names = dict(graph.names)
    graph = assume_requirements(round_once(graph), names)
    graph = stop_cancelling_shifts(graph, names).rewrite(scatter_as_gather, names)
    graph = graph.rewrite(lambda node: push_gather(node, names), names)  # first: renormalize looks through no gather
    graph = gather_operands(graph, names)
    graph = graph.rewrite(lambda node: renormalize(node, names), names)
    peaks = {(node.args[0], node.over): node for node in graph.nodes() if node.op is Op.REDUCE and node.attr == "peak"}
    return graph.rewrite(lambda node: reuse_peak(node, peaks), names)


def round_once(graph: Graph) -> Graph:
    """Leaves out a cast that an output's own store repeats. Exact: a second rounding changes nothing."""
    repeated = (value.op is Op.NARROW and value.attr == port.dtype for port, value in zip(graph.outputs, graph.values))
    return dataclasses.replace(
        graph, values=tuple(x.args[0] if again else x for x, again in zip(graph.values, repeated))
    )


def assume_requirements(graph: Graph, names: Names) -> Graph:
    """Takes each requirement as true inside the outputs, where a false one ends in NaN anyway.

    Safe only where the NaN covers all that the condition reaches: no integer output, and no mixing of its rows.
    """
    mixed = {axis for node in walk(graph.values) if node.op is not Op.SIZE for axis in node.over}
    exposed = set(walk(value for value in graph.values if not dtypes.is_float(value.dtype)))
    facts: dict[Node, Node] = {}
    for condition in graph.requires:
        if not condition.axes & mixed:
            parts = walk(
                [condition], lambda n: n.args if n.op is Op.AND or (n.op is Op.REDUCE and n.attr == "all") else ()
            )
            facts |= {part: build.TRUE for part in parts if part not in exposed and part.op is not Op.CONST}
    return dataclasses.replace(graph, values=substitute(graph.values, facts, names)) if facts else graph


def scatter_as_gather(node: Node) -> Node | None:
    """A scatter by a permutation, as one that undoes a sort, is a gather by its inverse. Each target has one entry."""
    back = permutations.inverse(node.args[1], node.over) if node.op is Op.SCATTER and node.over == node.into else None
    if back is None:
        return None
    moved = build.gather(node.args[0], node.over, back)
    return build.add(moved, 0) if node.attr == "sum" else moved  # a sum starts at +0


def push_gather(node: Node, names: Names) -> Node | None:
    """gather(f(x)) -> f(gather(x)) for a pointwise f, which then runs on the chosen elements alone. Exact."""
    if node.op is not Op.GATHER or node.args[0].op not in POINTWISE or node.holes or node.args[1].op is Op.CONST:
        return None
    source, ids = node.args

    def opened(part: Node) -> bool:
        return part.op in POINTWISE and not part.axes.isdisjoint(node.over)

    region = walk([source], lambda part: part.args if opened(part) else ())
    if len(region) > LARGEST_PUSHED:
        return None
    done: dict[Node, Node] = {}
    for part in region:
        done[part] = (
            build.rebuild(part, [done[a] for a in part.args]) if opened(part) else build.gather(part, node.over, ids)
        )
    names.update({done[part]: f"{names[part]}_at" for part in region[:-1] if part in names and opened(part)})
    return done[source]


def gather_operands(graph: Graph, names: Names) -> Graph:
    """gather(dot(a, b)) -> dot(a, gather(b)), where nothing reads more than a few entries of each long row. Each of
    those is the same sum.
    """

    def is_sparse(user: Node, product: Node) -> bool:
        if user.op is not Op.GATHER or user.holes or not user.args[1].axes.isdisjoint(product.over):
            return False
        sides = [side for side in product.args if not side.axes.isdisjoint(user.over)]
        picked = volume(user.args[1].axes - product.axes, run_time=64)
        apart = user.args[1].axes.isdisjoint(user.over)
        return apart and len(sides) == 1 and SPARSEST_DENSE * picked <= volume(user.over, run_time=0)

    dense = {arg for node in graph.nodes() for arg in node.args if arg.op is Op.DOT and not is_sparse(node, arg)}
    dense.update(graph.values)
    done: dict[Node, Node] = {}
    for node in graph.nodes():
        args = [done[arg] for arg in node.args]
        if node.op is Op.GATHER and args[0].op is Op.DOT and node.args[0] not in dense:
            done[node] = build.rebuild(args[0], [build.gather(side, node.over, args[1]) for side in args[0].args])
        else:
            done[node] = build.rebuild(node, args)
        inherit(names, node, done[node])
    return graph.mapped(done, names)


def renormalize(node: Node, names: Names) -> Node | None:
    """w / sum(w) -> softmax(log w), where w is an exponential or a sigmoid times what the sum does not vary.

    Equal in real numbers, and finite where every w underflows. It loses a NaN in the factor that cancels.
    """
    match node:
        case Node(op=Op.DIV, args=(w, Node(op=Op.REDUCE, attr="sum", args=(summed,), over=over))) if summed is w:
            logits = _logarithm(w, frozenset(over))
        case _:
            return None
    if logits is None:
        return None
    peak = build.reduce("peak", logits, over)
    e = build.apply(Op.EXP, build.sub(logits, peak))
    total = build.reduce("sum", e, over)
    for part, name in ((logits, "score"), (peak, "peak"), (e, "e"), (total, "total")):
        names.setdefault(part, name)
    inherit(names, node, build.div(e, total))
    return build.div(e, total)


def _logarithm(w: Node, over: frozenset[Axis], depth: int = 0) -> Node | None:
    """log(w), up to a term that does not vary along `over`."""
    varies = [bool(arg.axes & over) for arg in w.args]
    if depth > 8:
        return None
    match w.op:
        case Op.EXP:
            (x,) = w.args
            shifted = x.op is Op.SUB and x.args[1].op is Op.REDUCE and x.args[1].attr == "peak"
            return x.args[0] if shifted and not x.args[1].axes & over else x
        case Op.SIGMOID:
            return build.neg(build.apply(Op.SOFTPLUS, build.neg(w.args[0])))
        case Op.MUL | Op.DIV if varies == [True, False] or (varies == [False, True] and w.op is Op.MUL):
            return _logarithm(w.args[varies.index(True)], over, depth + 1)
        case Op.WHERE:
            sides = [_logarithm_of_fill(side) or _logarithm(side, over, depth + 1) for side in w.args[1:]]
            if sides[0] and sides[1] and any(map(_logarithm_of_fill, w.args[1:])):
                return build.where(w.args[0], sides[0], sides[1])
    return None


def _logarithm_of_fill(side: Node) -> Node | None:
    return (
        build.const(-math.inf, side.dtype)
        if build.is_const(side, 0)
        else side
        if build.is_const(side, math.nan)
        else None
    )


def reuse_peak(node: Node, peaks: dict[tuple[Node, tuple[Axis, ...]], Node]) -> Node | None:
    """all(x < c) -> max(x) < c, where a softmax has that maximum already. Exact: the maximum propagates NaN."""
    match node:
        case Node(op=Op.REDUCE, attr="all", args=(Node(op=Op.LT, args=(x, Node(op=Op.CONST) as bound)),), over=over):
            if (x, over) in peaks and bound.attr > -math.inf:
                return build.less(peaks[x, over], bound)
    return None
