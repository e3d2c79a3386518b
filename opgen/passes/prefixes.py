"""Finds the scans that only add up, along the axis that is contiguous in memory.

A thread for each row would read such an axis a whole row apart from its neighbours, and leave most of the device idle.
"""

from collections.abc import Sequence

from opgen.ir import build, dtypes
from opgen.ir.nodes import Node, Op, Scan, make
from opgen.passes import tuning
from opgen.passes.order import AxisOrder


def as_prefix_sum(node: Node, order: AxisOrder, nodes: Sequence[Node]) -> Node | None:
    """A scan's result as sums that a row's threads can share, which changes only the order of the additions.

    `nodes` are those of the whole graph.
    """
    if node.op not in (Op.TRACE, Op.FINAL):
        return None
    scan, active = Scan.of(node.args[0]), build.active(node.args[0])
    terms = list(map(_term, scan.holes, scan.following))
    short = scan.time.static and scan.time.length <= tuning.LONGEST_SERIAL_SUM
    if short or None in terms or any(order(hole.axes)[-1] != scan.time for hole in scan.holes):
        return None
    if node.op is Op.TRACE and node.args[1] not in scan.following:
        return None
    number = node.attr if node.op is Op.FINAL else scan.following.index(node.args[1])
    start, term = scan.initial[number], terms[number]
    assert term
    if scan.lengths is build.size((scan.time,)):
        active = build.TRUE
    term = build.where(active, term, 0)
    sums = make(Op.PREFIX, (term,), node.dtype, scan.reverse, (scan.time,), (), node.bounds and dtypes.INT64)
    if node.op is Op.TRACE:
        return build.where(active, build.add(start, sums), 0)
    recorded = (Scan.of(other.args[0]).holes for other in nodes if other.op is Op.TRACE)
    if scan.holes in recorded:  # the last carry must equal the last output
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
