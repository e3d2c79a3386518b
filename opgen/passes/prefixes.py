"""Finds the scans whose steps many threads can share: those that only add, or that multiply their carry and add.

With a thread for each sequence, few long sequences would leave most of the device idle.
"""

from collections.abc import Sequence

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, inherit, substitute
from opgen.ir.nodes import POINTWISE, Node, Op, Scan, make, walk
from opgen.passes import tuning
from opgen.passes.order import AxisOrder
from opgen.passes.pairs import Sizes


def find_prefixes(graph: Graph) -> Graph:
    order, sizes, nodes = AxisOrder(graph), Sizes(graph), graph.nodes()
    recorded: dict[Node, list[Node]] = {}  # by each scan's first carry, which a rewrite leaves as it is
    for node in nodes:
        if node.op is Op.TRACE:
            recorded.setdefault(node.args[0].args[1], []).append(node.args[1])

    def rewrite(node: Node) -> Node | None:
        if node.op not in (Op.TRACE, Op.FINAL):
            return None
        scan = Scan.of(node.args[0])
        if scan.time.static and scan.time.length <= tuning.LONGEST_SERIAL_SUM:
            return None
        traced = recorded.get(scan.holes[0], [])
        terms = list(map(_term, scan.holes, scan.following))
        if None not in terms:  # along any other axis, one thread adds them in order, and so exactly as written
            along_memory = all(order(hole.axes)[-1] == scan.time for hole in scan.holes)
            return _as_sums(node, terms, bool(traced)) if along_memory else None  # type: ignore[arg-type]
        simple = all(part.op in (*POINTWISE, Op.HOLE) for part in scan.step(traced))
        small = not any(sizes.unlike_any_port(hole.axes) for hole in scan.holes)
        return _as_affine(node, graph) if simple and small and len(scan.holes) == 1 else None

    return graph.rewrite(rewrite, graph.names)


def _active(loop: Node) -> Node:
    return build.TRUE if loop.args[0] is build.size(loop.over) else build.active(loop)


def _as_sums(node: Node, terms: Sequence[Node], recorded: bool) -> Node | None:
    """This changes only the order of the additions."""
    scan, active = Scan.of(node.args[0]), _active(node.args[0])
    if node.op is Op.TRACE and node.args[1] not in scan.following:
        return None
    number = node.attr if node.op is Op.FINAL else scan.following.index(node.args[1])
    start, term = scan.initial[number], build.where(active, terms[number], 0)
    sums = make(Op.PREFIX, (term,), node.dtype, scan.reverse, (scan.time,), (), node.bounds and dtypes.INT64)
    if node.op is Op.TRACE:
        return build.where(active, build.add(start, sums), 0)
    if recorded:  # the last carry must equal the last output
        last = build.const(0, "int64") if scan.reverse else build.sub(build.size((scan.time,)), 1)
        term = build.where(build.equal(build.iota(scan.time), last), sums, 0)
    return build.add(start, build.reduce("sum", term, [scan.time]))


def _term(carry: Node, following: Node) -> Node | None:
    """What a step adds to a carry, if it does nothing else."""
    others = [arg for arg in following.args if arg is not carry]
    if len(others) != len(following.args) - 1 or any(arg.holes for arg in others):
        return None
    if following.op is Op.SUB and following.args[0] is carry:
        return build.neg(others[0])
    return others[0] if following.op is Op.ADD else None


def affine(node: Node, carry: Node) -> tuple[Node, Node] | None:
    """a and b, if `node` is a * carry + b and names the carry once. A form that could cancel is left as it is."""
    if node is carry:
        return build.const(1, node.dtype), build.const(-0.0, node.dtype)
    inside = [arg for arg in node.args if arg.holes]
    found = affine(inside[0], carry) if len(inside) == 1 and node.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG) else None
    if found is None:
        return None
    a, b = (build.rebuild(node, [part if arg.holes else arg for arg in node.args]) for part in found)
    if node.op in (Op.ADD, Op.SUB):
        return build.neg(found[0]) if node.op is Op.SUB and node.args[1].holes else found[0], b
    return a, found[1] if build.is_const(found[1], 0) else b


def _as_affine(node: Node, graph: Graph) -> Node | None:
    """Each step is still computed as written, from a carry that the composed steps before it give."""
    scan, active = Scan.of(node.args[0]), _active(node.args[0])
    (carry,), (start,), (following,) = scan.holes, scan.initial, scan.following
    found = affine(following, carry) if dtypes.is_float(carry.dtype) else None
    if found is None or any(part.op is Op.SCAN for part in walk([start])):
        return None
    args = (build.where(active, found[1], -0.0), build.where(active, found[0], 1), start)
    before = make(Op.PREFIX, args, carry.dtype, scan.reverse, (scan.time,))
    inherit(graph.names, carry, before)
    (value,) = substitute([node.args[1] if node.op is Op.TRACE else following], {carry: before}, graph.names)
    if node.op is Op.TRACE:
        return build.where(active, value, 0)
    last = build.const(0, "int64") if scan.reverse else build.sub(scan.lengths, 1)
    picked = build.reduce("sum", build.where(build.equal(build.iota(scan.time), last), value, 0), [scan.time])
    return build.where(build.less(0, scan.lengths), picked, start)
