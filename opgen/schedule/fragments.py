"""Places a kernel with products on tensor cores. Its values lie on the threads as the result of an mma.sync does.

Along the rows a thread has every eighth element, and lane bits 2 to 4 say which. Along the columns of a tile, and
along the width of a second product, it has two of every eight, and bits 0 and 1 say which.
"""

from collections.abc import Sequence

from opgen.ir import dtypes
from opgen.ir.nodes import SWEEPS, Axes, Axis, Node, Op, volume, walk
from opgen.passes import terms, tile_shapes, tuning
from opgen.passes.order import AxisOrder
from opgen.schedule.kernel import Kernel
from opgen.schedule.placement import Place, Placement, Tiles
from opgen.schedule.roles import Roles


def along_rows(shape: tile_shapes.Shape) -> Place:
    return Place(threads=8, shift=2, steps=shape.rows // 8, warps=shape.warps)


def along_columns(count: int, *, looped: bool = False) -> Place:
    return Place(vector=2, threads=4, steps=count // 8, looped=looped)


def _along_width(width: Axes) -> dict[Axis, Place]:
    places, last = {axis: Place(steps=axis.length) for axis in width}, width[-1]
    if last.length % 8 == 0:
        return places | {last: along_columns(last.length)}
    return places | {width[-2]: Place(threads=4, steps=width[-2].length // 4), last: Place(vector=2)}


def place(kernel: Kernel, order: AxisOrder, *, alone: bool) -> Placement | None:
    """The sweeps must share their loops. Beside them there is room for pointwise work on their results."""
    sweeps, pairs = kernel.heavy, [node for node in kernel.nodes if node.op is Op.PAIR_DOT]
    if kernel.lookups or None in kernel.tiles.values() or any(node.op not in SWEEPS for node in sweeps):
        return None
    stored = [frozenset(store.memory.axes) for store in kernel.stores]
    works = {(node.axes.difference(node.into), node.over) for node in sweeps} or {(axes, ()) for axes in stored}
    online = _online(kernel)
    if len(works) > 1 or len({node.attr[:2] for node in sweeps + pairs}) > 1 or online is None:
        return None
    ((kept, loops),), tiling = works, pairs[0].attr
    looped = bool(loops) and loops[-1] in tiling.axes
    row, column = sorted(order(tiling.axes), key=lambda axis: axis in loops)
    widths = [node.into for node in sweeps if node.into]
    if not all(kept <= axes and any(axes - kept <= set(width) for width in [(), *widths]) for axes in stored):
        return None
    if sweeps and any(node.op is Op.PAIR_DOT for store in kernel.stores for node in _before(kernel, [store.value])):
        return None
    across = [pair for width in widths for pair in _along_width(width).items()]
    staged = _staged(kernel, row, column) if looped else []
    shape = tile_shapes.choose(_needs(kernel, row, column, staged), row, alone=alone)
    if shape is None or len(set(across)) > len(dict(across)):
        return None
    places = {axis: Place() for axis in (*kept, *loops)} | dict(across)
    places |= {row: along_rows(shape), column: along_columns(shape.columns, looped=looped)}
    rows = (*order(kept - {row, column}), row, *[column] * (not looped))
    roles = Roles(rows, (), None, loops, tuple(dict(across)), frozenset(), frozenset(), False, False)
    tiles = Tiles(row, column, shape, tiling.dtype, online, tuple(staged))
    pressure = _needs(kernel, row, column, staged).registers(shape)
    return Placement(roles, places, (), None, 0, 2, shape.warps * tuning.WARP, 0, pressure=pressure, tiles=tiles)


def place_grouped(node: Node) -> Placement:
    """The rows of a tile are entries, or those of a group's matrix."""
    grouping = node.attr
    tall = node.op is Op.GROUPED_DOT or volume(grouping.rows) > 4 * tile_shapes.FRAGMENT
    columns = min(tuning.GROUPED_COLUMNS, tile_shapes.padded(volume(grouping.columns)))
    shape = tile_shapes.Shape(tuning.BLOCK // tuning.WARP, tile_shapes.FRAGMENT * (1 + tall), columns)
    row = (grouping.entries if node.op is Op.GROUPED_DOT else grouping.rows)[-1]
    tiles = Tiles(row, grouping.columns[-1], shape, grouping.precision.operands, {}, ())
    roles = Roles((), (), None, (), (), frozenset(), frozenset(), False, False)
    return Placement(roles, {}, (), None, 0, 2, tuning.BLOCK, 0, tiles=tiles)


def _before(kernel: Kernel, roots: Sequence[Node]) -> list[Node]:
    """What some values are made from, as far as the kernel's sweeps."""
    return walk(roots, lambda node: () if node in kernel.heavy else kernel.operands(node))


def _online(kernel: Kernel) -> dict[Node, Node] | None:
    """Each sweep that needs another one, with its factor exp2((x - shift) * k) whose shift is that one, a maximum.

    Its sums can then be rescaled whenever the maximum grows. None if a sweep needs another in any other way.
    """

    def waits(roots: Sequence[Node]) -> bool:
        return any(node in kernel.heavy for node in _before(kernel, [root for root in roots if root in kernel.uses]))

    found = {}
    for sweep in (node for node in kernel.heavy if waits(kernel.operands(node))):
        factors, guards = terms.factors(sweep.args[0])
        waiting = [pair for pair in factors if waits(pair[:1])]
        if sweep.attr.kind != "sum" or len(waiting) != 1 or waits([*guards, *kernel.operands(sweep)[1:]]):
            return None
        ((power, exponent),) = waiting
        if exponent != 1 or power.op is not Op.FAST_EXP2 or power in kernel.loads:
            return None
        x, shift = power.args[0].args[0].args
        if waits([x]) or shift.args[0] not in kernel.heavy:
            return None
        found[sweep] = power
    return found


def _staged(kernel: Kernel, row: Axis, column: Axis) -> list[Node]:
    """The values that come from memory and are one for each column. A block computes each once, a tile ahead."""
    users = (node for node in kernel.nodes if row in node.axes or node in kernel.heavy)
    found = dict.fromkeys(arg for node in users for arg in kernel.operands(node))
    own = (node for node in found if column in node.axes and row not in node.axes)
    return [node for node in own if any(n in kernel.loads and column in n.axes for n in walk([node], kernel.operands))]


def _needs(kernel: Kernel, row: Axis, column: Axis, staged: Sequence[Node]) -> tile_shapes.Needs:
    operands = tile_shapes.operands(node for node in kernel.nodes if node not in kernel.loads)
    kept, streamed = ([volume(width) for x, width in operands if axis in x.axes] for axis in (row, column))
    held = (node for node in kernel.nodes if node.op is Op.PAIR_DOT or node in kernel.loads or node in kernel.heavy)
    arrays = sum(node.axes >= {row, column} for node in held) + any(node.op is Op.UNIFORM for node in kernel.nodes)
    sums = [volume(node.into) for node in kernel.heavy if node.into]
    per_column = sum(dtypes.itemsize(node.dtype) for node in staged)
    return tile_shapes.Needs(kept, streamed, sums, arrays, per_column, len(kernel.heavy) - len(sums))
