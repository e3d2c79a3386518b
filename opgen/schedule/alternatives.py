"""Other kernels for sizes at which the first is slow. All give the same bits, and the call's sizes choose."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opgen.ir import build
from opgen.ir.graph import Names, inherit
from opgen.ir.naming import readable
from opgen.ir.nodes import POINTWISE, Axes, Axis, Kind, Node, Op, joint_size, volume
from opgen.ir.plan import Count, When
from opgen.passes import tuning
from opgen.passes.order import AxisOrder
from opgen.passes.spread import picks_one_step
from opgen.schedule.kernel import Kernel
from opgen.schedule.memory import Access, Memory, Store
from opgen.schedule.placement import Place, Placement
from opgen.schedule.placer import place


class Alternative(NamedTuple):
    """`suffix` ends its name. `sizes` are those that it adds to the plan."""

    suffix: str
    when: When
    kernel: Kernel
    placement: Placement
    sizes: tuple[tuple[str, Count], ...] = ()


def _count(axes: Iterable[Axis]) -> Count:
    return Count.of(axis.size for axis in axes)


def find(kernel: Kernel, placement: Placement, order: AxisOrder, names: Names) -> list[Alternative]:
    """At most one of them holds at any size."""
    if placement.tiles:
        return []
    if placement.wide in placement.roles.rows and placement.roles.spread:
        found = [_other_columns(kernel, placement)]
    else:
        found = [
            _few_terms(kernel, placement),
            *_short_rows(kernel, placement),
            _block_per_sequence(kernel, placement, order),
            _flattened(kernel, placement, order, names),
        ]
    return list(filter(None, found))


def _is_plane(rows: Axes) -> bool:
    return len(rows) > 1 or volume(rows, run_time=1) >= tuning.SMALLEST_PLANE


def _side_by_side(placement: Placement) -> Placement:
    return dataclasses.replace(placement, tile_bits=0, low_bits=tuning.BLOCK.bit_length() - 1, block=tuning.BLOCK)


def _few_terms(kernel: Kernel, placement: Placement) -> Alternative | None:
    """For a reduction down a plane's columns that has at most one term for each of its threads.

    One thread then takes them all, in the same order: those of a warp's lanes pairwise, and then the warps in turn.
    """
    if len(placement.loops) != 1 or placement.wide not in placement.roles.rows or not _is_plane(placement.roles.rows):
        return None
    (axis,), lanes = placement.loops, tuning.WARP >> placement.low_bits
    own = placement.places[axis]
    if axis.static or own.vector > 1 or own.mask != placement.tile_mask or own.threads <= lanes or kernel.exchanges:
        return None
    plain = (n.op is Op.REDUCE and n.attr != "prod" and (axis not in n.over or len(n.over) == 1) for n in kernel.heavy)
    if kernel.online or _has_fused_terms(kernel) or not all(plain) or _other_threads(placement, axis):
        return None
    places = {**placement.places, axis: Place(steps=lanes, looped=True)}
    alone = dataclasses.replace(_side_by_side(placement), places=places, pairwise=True)
    if lanes > tuning.SHORT_ROW_LANES or max(map(alone.registers, kernel.meetings())) > tuning.MOST_PRODUCT_TERMS:
        return None
    return Alternative("few_terms", When(((_count([axis]), 0, own.threads),)), kernel, alone)


def _other_threads(placement: Placement, axis: Axis) -> int:
    """The bits of a thread's number that the tile's other axes use. A kernel with fewer threads must keep them."""
    return placement.mask(set(placement.roles.tile) - {axis})


def _has_fused_terms(kernel: Kernel) -> bool:
    """A sum rounds such a term only where it is a thread's first."""
    return any(node.op is Op.MUL and node.attr == "term" for node in kernel.nodes)


def _other_columns(kernel: Kernel, placement: Placement) -> Alternative | None:
    """A sum down columns gives each block a few hundred columns, and each of its warps other rows.

    Where the columns are a whole plane, the rows may be too few for that. Else the columns may be.
    """
    roles, wide = placement.roles, placement.wide
    assert wide
    warps = placement.block >> placement.low_bits
    if (
        placement.tile_bits
        or placement.loops
        or placement.lean
        or placement.rows_per_block < tuning.WARP
        or any(map(placement.through_shared, kernel.exchanges))
    ):
        return None
    if _is_plane(roles.rows):
        possible = volume(roles.spread, run_time=1) <= warps and not _has_fused_terms(kernel)
        return (
            Alternative("few_rows", When(((_count(roles.spread), 0, warps),)), kernel, _side_by_side(placement))
            if possible
            else None
        )
    if wide.static or warps * tuning.NARROW_LANES < tuning.WARP:
        return None
    narrow = dataclasses.replace(
        placement,
        places={**placement.places, wide: Place()},
        low_bits=tuning.NARROW_LANES.bit_length() - 1,
        block=warps * tuning.NARROW_LANES,
        stage=None,
        pressure=0,
        in_order=True,
    )
    return Alternative("narrow", When(((_count([wide]), 0, tuning.SHORT_AXIS),)), kernel, narrow)


def _short_rows(kernel: Kernel, placement: Placement) -> Iterator[Alternative]:
    """For reduced rows of run-time length that end within their first few vectors. Only idle threads are left out."""
    if not placement.loops or placement.roles.spread or placement.stage is None or kernel.exchanges:
        return
    axis, least = placement.loops[-1], 0
    own = placement.places[axis]
    if axis.static or not own.in_warps or own.mask != placement.tile_mask or placement.low_bits:
        return
    if any(n.op not in (Op.REDUCE, Op.PREFIX) for n in kernel.heavy) or all(a.static for a in placement.roles.rows):
        return
    for suffix, lanes in (("one_thread", 1), ("short", tuning.SHORT_ROW_LANES), ("one_warp", tuning.WARP)):
        short = dataclasses.replace(
            placement,
            places={**placement.places, axis: dataclasses.replace(own, threads=lanes, steps=1)},
            tile_bits=lanes.bit_length() - 1,
            stage=placement.stage._replace(lanes=lanes),
        )
        if short != placement and _other_threads(placement, axis) < lanes:
            yield Alternative(suffix, When(((_count([axis]), least, lanes * own.vector),)), kernel, short)
            least = lanes * own.vector + 1


def _block_per_sequence(kernel: Kernel, placement: Placement, order: AxisOrder) -> Alternative | None:
    """For few long sequences. A sum along time would add in another order, unless it only picks one step."""
    if not kernel.prefixes:
        return None
    (time,), rows = kernel.prefixes[0].over, placement.roles.rows
    others = [node for node in kernel.heavy if node.op is not Op.PREFIX]
    most_rows = tuning.ENOUGH_SEQUENCES // placement.places[time].threads
    if not all(map(picks_one_step, others)) or volume([time], run_time=2**31) < tuning.LONG_SEQUENCE:
        return None
    wide = place(kernel, order, whole_blocks=True) if volume(rows, run_time=1) <= most_rows else None
    if wide is None or _tile(wide.places[time]) != _tile(placement.places[time]):
        return None
    few = [] if all(axis.static for axis in rows) else [(_count(rows), 0, most_rows)]
    when = When(((_count([time]), tuning.LONG_SEQUENCE, None), *few))
    return Alternative("long", when, kernel, wide)


def _tile(place: Place) -> tuple[int, ...]:
    return place.vector, place.steps, place.neighbours * place.in_warps


def _flattened(kernel: Kernel, placement: Placement, order: AxisOrder, names: Names) -> Alternative | None:
    """For elementwise work whose last axis is short, such as three colours: vectors then run on across its ends.

    An array that lacks some of the axes is read at indices that divisions give.
    """
    dims, last = kernel.stores[0].memory.dims, placement.wide
    if kernel.heavy or kernel.lookups or kernel.ignores_positions() or len(kernel.nodes) > tuning.LONGEST_STEPPED:
        return None
    if (
        len(dims) < 2
        or dims[-1] != (last,)
        or last is None
        or any(store.memory.dims != dims for store in kernel.stores)
    ):
        return None
    if last.static and (last.length % 4 == 0 or last.length >= tuning.SHORT_ROW):
        return None
    axes = kernel.stores[0].memory.axes
    size = joint_size(axes)
    flat = Axis("element", size, Kind.ENTRIES)
    at, rest = {}, build.iota(flat)
    for axis in reversed(axes[1:]):
        length = build.apply(Op.MAXIMUM, build.size((axis,)), 1)  # which makes the divisions plain ones
        at[axis], rest = build.apply(Op.MOD, rest, length), build.apply(Op.FLOORDIV, rest, length)
    at[axes[0]] = rest
    for axis, position in at.items():
        names.setdefault(position, readable(axis.name))
    sources: dict[Node, Memory] = {}
    done: dict[Node, Node] = {}
    dense = [store.memory.name for store in kernel.stores]
    for node in kernel.nodes:
        if access := kernel.loads.get(node):
            memory, whole = access.memory, access == Access.at(access.memory) and access.memory.dims == dims
            dense += [memory.name] * whole
            memory = Memory(memory.name, memory.dtype, ((flat,),)) if whole else memory
            sources[source := build.stored(memory.name, node, memory.axes, memory.dtype)] = memory
            indices = (done.get(index) or _moved(index, at) for index in access.indices)
            done[node] = source if whole else build.lookup(source, dict(zip(memory.axes, indices)))
        elif node.op is Op.IOTA:
            done[node] = build.iota(flat) if node.into == axes else _moved(node, at)
        else:
            done[node] = (
                build.rebuild(node, [done[arg] for arg in node.args])
                if node.op in POINTWISE and not node.on_host
                else node
            )
        inherit(names, node, done[node])
    stores = [Store(Memory(s.memory.name, s.memory.dtype, ((flat,),)), done[s.value]) for s in kernel.stores]
    twin = Kernel(stores, sources.get)
    found = place(twin, order)
    indexed = any(access.memory.name not in dense and len(access.axes) == len(axes) for access in kernel.loads.values())
    longest = tuning.WIDEST_VECTOR if indexed else tuning.SHORT_ROW  # an indexed array is read an element at a time
    when = When(((_count([last]), 1, longest - 1),), tuple(dense))
    sizes = () if flat.static else ((str(size), _count(axes)),)
    return Alternative("flat", when, twin, found, sizes) if found else None


def _moved(node: Node, at: dict[Axis, Node]) -> Node:
    """An index that is made of positions and constants, in terms of the flat position."""
    if node.op is not Op.IOTA:
        return build.rebuild(node, [_moved(arg, at) for arg in node.args]) if node.axes else node
    position = build.const(0, "int64")
    for axis in node.into:
        position = build.add(build.mul(position, build.size((axis,))), at[axis])
    return position
