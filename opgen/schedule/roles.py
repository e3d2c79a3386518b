"""What each axis is to a kernel: a row, a row that is summed over, time, or part of the tile of one row's threads.

`assign` refuses a kernel that would be wrong, or that would leave most of the device idle and could be split.
"""

from dataclasses import dataclass

from opgen.ir.nodes import Axes, Axis, Kind, Node, Op, Scan, ordered, volume, walk
from opgen.passes import tuning
from opgen.passes.order import AxisOrder
from opgen.schedule.kernel import Kernel
from opgen.schedule.sides import find_sides


@dataclass(frozen=True)
class Roles:
    rows: Axes  # nothing communicates along them; they are laid out over the grid
    spread: Axes  # rows that a PARTIAL reduces: each block loops over its share
    parts: Axis | None  # counts those blocks
    serial: Axes  # a scan's time, or the members of a segment: one thread goes through them in order
    tile: Axes
    unthreaded: frozenset[Axis]  # of the tile, those that stay whole in each thread
    loopable: frozenset[Axis]  # of the tile, those that are only ever reduced
    scanned: bool  # a scan that threads share runs along its looped axis
    backwards: bool  # a running sum needs the loop to go from its axis's end to the start


def assign(kernel: Kernel, order: AxisOrder, *, alone: bool = False) -> Roles | None:
    partials = [node for node in kernel.heavy if node.op is Op.PARTIAL]
    segments = [node for node in kernel.heavy if node.op is Op.SEGMENT_SUM]
    if len({node.over for node in partials}) + len(kernel.scans) + bool(segments) > 1:
        return None
    if len({node.over for node in segments}) < len(segments) or len({node.axes for node in segments}) > 1:
        return None
    if kernel.prefixes and (partials or len({(node.over, node.attr.reverse) for node in kernel.prefixes}) > 1):
        return None
    if kernel.stepped and len({node.over for node in kernel.heavy if node.op is Op.REDUCE} - {kernel.stepped}) > 1:
        return None  # a thread would hold a whole side of the carry, for every step of a block
    if kernel.stepped and (partials or (kernel.scans and len(kernel.heavy) > 1)):
        return None  # its threads would no longer lie side by side in independent blocks
    if any(arg in partials for node in kernel.nodes for arg in kernel.operands(node)):
        return None
    spread, parts = (partials[0].over, partials[0].into[0]) if partials else ((), None)
    serial = tuple(node.over[0] for node in kernel.scans + segments)
    mixing = [node for node in kernel.heavy + kernel.lookups if node.op not in (Op.PARTIAL, Op.SCAN, Op.SEGMENT_SUM)]
    consumed = {axis for node in mixing for axis in node.over + node.into}
    reduced = {axis for node in mixing if node.op in (Op.REDUCE, Op.PREFIX, Op.TOP_K) for axis in node.over}
    unthreaded: list[Axis] = []
    apart = {*spread, *serial, *(axis for node in segments for axis in node.args[1].axes)}
    for axis in kernel.constant_axes():
        if axis.kind is Kind.PIECES and any(axis in node.axes for node in kernel.heavy):
            return None
        if axis.static and axis.length <= tuning.SHORT_AXIS and axis not in apart:
            unthreaded += [axis] * (volume([*unthreaded, axis]) <= tuning.MOST_UNTHREADED)
    whole = {*unthreaded, *(axis for node in mixing for axis in node.into)}
    sharing = [node for node in mixing if node.op is not Op.LOOKUP or not set(node.over) <= set(unthreaded)]
    for node in sharing:  # what goes through shared memory does so in one piece
        if node.op in (Op.SCATTER, Op.LOOKUP):
            whole |= {*node.over, *(node.axes if node.op is Op.SCATTER else node.args[0].axes)}

    # Work that lacks a row axis would be repeated along it.
    works = [node.axes.union(node.over) for node in kernel.heavy if node.op is not Op.SCAN]
    works += [hole.axes for loop in kernel.scans for hole in Scan.of(loop).holes]
    works += [frozenset(store.memory.axes) for store in kernel.stores if store.value not in partials]
    if consumed & {*spread, *serial} or not all(work.issuperset(spread) for work in works):
        return None
    outside = {*spread, *serial, parts}
    widest = max(works, key=volume)
    if not kernel.heavy and all(work <= widest for work in works):
        # A value that a long row shares is not worth a launch of its own, so the row's first thread stores it.
        works = [work for work in works if volume(widest - work, run_time=2**31) <= tuning.LONGEST_WHOLE_ROW]
    rows = frozenset.intersection(*works) - consumed - outside - set(unthreaded)
    tile = frozenset().union(*kernel.meetings()) - rows - outside
    loopable = (tile & reduced) - whole
    if not all(axis.static or axis in loopable for axis in tile):
        return None
    if any(axis.kind is Kind.PIECES and any(axis in node.axes for node in kernel.heavy) for axis in tile):
        return None
    for node in segments:  # the threads of a warp loop for different lengths, so none may wait for another
        if not node.args[1].axes <= rows or any(node.over[0] in other.axes for other in sharing):
            return None
    if kernel.scans and not _scan_fits(kernel, rows, mixing):
        return None
    backwards = any(node.attr.reverse for node in kernel.prefixes)
    roles = Roles(
        order(rows),
        order(spread),
        parts,
        serial,
        order(tile),
        frozenset(unthreaded),
        frozenset(loopable),
        bool(kernel.prefixes),
        backwards,
    )
    can_split = not alone or kernel.scans
    return None if can_split and _is_wasteful(kernel, roles, works, mixing, sharing) else roles


def _is_wasteful(
    kernel: Kernel, roles: Roles, works: list[frozenset[Axis]], mixing: list[Node], sharing: list[Node]
) -> bool:
    """Whether separate kernels would keep more of the device busy, or repeat less."""
    rows, tile, loopable = frozenset(roles.rows), frozenset(roles.tile), roles.loopable
    consumed = {axis for node in mixing for axis in node.over + node.into}
    if not kernel.scans and any(_serializes(axis, mixing, [work & tile for work in works]) for axis in loopable):
        return True
    # Reductions along different axes of a huge tile would leave one block with what each could spread over many.
    kept = (volume(node.axes & loopable, run_time=1) for node in mixing if node.op is Op.REDUCE and not node.holes)
    if max(kept, default=1) >= tuning.LONGEST_NESTED and volume(tile, run_time=1) > tuning.LONGEST_WHOLE_ROW:
        return True
    if len({node.over for node in kernel.heavy}) > 1 and any(
        node.op is Op.REDUCE
        and volume(node.over) >= tuning.SHORTEST_PAIRED
        and find_sides(kernel, [node], ordered(node.axes))
        for node in kernel.heavy
    ):
        return True  # a kernel of its own reads far less
    unrelated = tile - consumed - roles.unthreaded  # threads that differ in these would repeat a work that lacks them
    if any(volume(unrelated - w) >= tuning.MOST_UNSHARED and volume(w & tile) >= tuning.ENOUGH_ROWS for w in works):
        return True
    if (
        not roles.spread
        and all(axis.static for axis in rows)
        and any(volume((w & tile) - consumed - roles.unthreaded) > tuning.MOST_UNSHARED for w in works)
    ):
        return True
    own = max(tuning.SHORT_ROW, *(4 * volume(work & tile) for work in works))
    tables = (node.args[0].axes for node in sharing if node.op is Op.LOOKUP and not node.holes)
    return any(not rows <= table and volume(table & tile) > own for table in tables)  # each row would compute it again


def _serializes(axis: Axis, mixing: list[Node], works: list[frozenset[Axis]]) -> bool:
    """Whether a small sum along a long axis would leave to one block what is a whole row's work at each position."""
    tile = frozenset().union(*works)
    summed = max(volume(node.args[0].axes & tile - {axis}) for node in mixing if axis in node.over)
    widest = max((volume(work - {axis}) for work in works if axis in work), default=1)
    least = tuning.LONGEST_NESTED * max(summed, 4) if axis.static else tuning.SHORT_AXIS * summed
    return volume([axis]) >= tuning.LONGEST_NESTED and widest >= least


def _scan_fits(kernel: Kernel, rows: frozenset[Axis], mixing: list[Node]) -> bool:
    """Beside a scan there is room for work before it, after it, and on each of its steps as they come."""
    (loop,) = kernel.scans
    scan = Scan.of(loop)
    users: dict[Node, list[Node]] = {node: [] for node in kernel.nodes}
    for node in kernel.nodes:
        for operand in kernel.operands(node):
            users[operand].append(node)
    steps, ends = (set(walk((n for n in users[loop] if n.op is op), users.__getitem__)) for op in (Op.TRACE, Op.FINAL))
    timed = [store.value for store in kernel.stores if scan.time in store.memory.axes]
    timed += [node for node in mixing if scan.time in node.axes and not node.holes and node.op is not Op.LOOKUP]
    return scan.lengths.axes <= rows and all(node in steps and node not in ends for node in timed)
