"""Maps blocks and threads to rows, and opens the loops that take a thread along a long row or over many rows."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Iterator, Mapping

from opgen.ir.naming import readable
from opgen.ir.nodes import Axes, Axis, Op, volume
from opgen.lower.builder import variable
from opgen.lower.expressions import ONE, ZERO, Apply, Const, Expr, Var, convert, integer, less, select, smaller
from opgen.lower.positions import Positions
from opgen.lower.statements import For, If, Return
from opgen.passes import tuning
from opgen.schedule.placement import grid_order


def axis_names(axis: Axis, pattern: str = "{}") -> tuple[str, ...]:
    """For an index along an axis. A prime marks a copy of an axis that the compiler made."""
    name = re.sub(r"'(?=\w)", "_", readable(axis.name).removesuffix("'within"))
    name = f"other_{name.partition(chr(39))[0]}" if name.endswith("'") else name
    return pattern.format(name), pattern.format(f"{name}_index"), pattern.format(f"first_{name}")


def return_unless(index: Expr, count: Expr) -> If:
    return If(Apply(Op.NOT, (less(index, count),), "bool"), [Return()])


class Grid:
    def __init__(self, positions: Positions) -> None:
        self.positions, self.code, self.parameters = positions, positions.code, positions.parameters
        self.placement, self.roles, self.places = self.code.placement, self.code.roles, self.code.places

    def _threads_along(self, axis: Axis) -> Expr:
        size, place = self.parameters.size(axis), self.places[axis]
        spans = (size + (place.span - 1)) // place.span * place.lanes
        if axis.static or place.span == 1:
            return spans
        return self.code.let(axis_names(axis, "{}_threads" if place.lanes > 1 else "{}_runs"), spans)

    def measure(self, axes: Axes) -> tuple[dict[Axis, Expr], Expr]:
        """Row axes in the order in which they are counted, each with its number of threads; and the product."""
        counts = {axis: self._threads_along(axis) for axis in grid_order(axes, self.placement.wide)}
        widest_first = sorted(counts.values(), key=lambda count: count.type == "int32")
        return counts, functools.reduce(operator.mul, widest_first, ONE)

    def unflatten(self, index: Expr, counts: Mapping[Axis, Expr]) -> None:
        code, counts = self.code, {axis: count for axis, count in counts.items() if count != ONE}
        if len(counts) > 1 and not isinstance(index, Var):
            index = code.let(("flat", "flat_index"), index)
        for number, (axis, count) in reversed(list(enumerate(counts.items()))):
            own, place = index % count if number else index, self.places[axis]
            dtype, first = "int32" if axis.static else "int64", own * place.vector
            if place.lanes > 1 and place.steps > 1:
                own = code.let(axis_names(axis, "{}_thread"), own, "uint32" if axis.static else dtype)
                first = own // place.lanes * place.span + own % place.lanes * place.vector
            self.positions.start_at(axis, code.let(axis_names(axis), first, dtype))
            index = index // count

    def begin(self, block: Expr, *, communicates: bool) -> None:
        """Finds the thread's row and its first element along each axis of the tile."""
        p, roles, code, positions = self.placement, self.roles, self.code, self.positions
        within = positions.tile_number()
        if roles.parts:
            parts = self.parameters.size(roles.parts)
            positions.start_at(roles.parts, code.let("part", block % parts if roles.rows else block, "int32"))
            block, within = block // parts, positions.lane(p.rows_per_block, 0)
        counts, total = self.measure(roles.rows)
        if roles.rows or (not roles.parts and p.rows_per_block > 1):
            item = block * Const(p.rows_per_block, "int64") + within if p.rows_per_block > 1 else block
            exact = total % p.rows_per_block == ZERO
            plain = len(counts) == 1 and self.places[roles.rows[0]].span == 1 and (exact or not communicates)
            item = code.let(axis_names(roles.rows[0]) if plain else "item", item, "int64")
            if not exact and not communicates:
                code.add(return_unless(item, total))
            elif not exact:  # a thread past the end still joins in every shuffle
                positions.live.append(code.let("live", less(item, total)))
                item = select(positions.live[0], item, self._place_in_run(roles.rows))
            if plain:
                positions.start_at(roles.rows[0], item)
            else:
                self.unflatten(item, counts)
        for axis in roles.tile:
            if self.places[axis].threads > 1 and not self.places[axis].looped:
                positions.start_at(axis, code.let(axis_names(axis), operator.add(*self._own_start(axis))))
        code.end_phase("This thread's row, and its first element in it" if p.tile_bits else "This thread's elements")

    def _own_start(self, axis: Axis) -> tuple[Expr, Expr]:
        """Of the thread's warp, if the steps of each warp lie together, and from there of the thread."""
        place, positions = self.places[axis], self.positions
        together = place.neighbours if place.steps > 1 else place.threads
        warp = positions.lane(place.threads // together, int(math.log2(together)))
        bounded = axis.static and not place.looped and positions.overhangs(axis)  # only the last step keeps its tests
        return warp * (together * place.registers), positions.lane(
            together, place.shift, bounded=bounded
        ) * place.vector

    def _place_in_run(self, axes: Axes) -> Expr:
        """Threads with no row of their own repeat one, and still lie side by side in it."""
        return self.positions.lane(math.prod(self.places[axis].lanes for axis in axes), 0)

    def loop_over(self, axis: Axis) -> contextlib.AbstractContextManager[None]:
        return self._over_rows() if axis in self.roles.spread else self._along_row(axis)

    @contextlib.contextmanager
    def _along_row(self, axis: Axis) -> Iterator[None]:
        code, size, span, backwards = (
            self.code,
            self.parameters.size(axis),
            self.places[axis].span,
            self.roles.backwards,
        )
        dtype = "int32" if volume([axis], run_time=2**31) <= 2**30 else "int64"
        start = variable(axis_names(axis, "{}_done" if backwards else "{}_start"), dtype)
        begin, own = self._own_start(axis)
        # A warp stops where its own part of the row ends, unless the loop may have a barrier.
        if self.roles.scanned or self.places[axis].mask != self.placement.tile_mask:
            begin, own = ZERO, begin + own
        with code.looping(axis, For(start, begin, size, integer(span))):
            if backwards:
                start = code.let(axis_names(axis, "{}_start"), (size - 1) // span * span - start, dtype)
            self.positions.start_at(axis, start if own == ZERO else code.let(axis_names(axis), start + own))
            yield

    @contextlib.contextmanager
    def _over_rows(self) -> Iterator[None]:
        """A loop over the block's share of the rows that a sum runs across."""
        p, code, positions, spread, parts = (
            self.placement,
            self.code,
            self.positions,
            self.roles.spread,
            self.roles.parts,
        )
        assert parts
        share = p.tiles_per_block // p.rows_per_block
        within = positions.lane(share, int(math.log2(p.block // share)))
        within = positions.tile_number() if p.rows_per_block == 1 else within
        counts, total = self.measure(spread)
        masked = share > 1 and not p.group  # a thread with no row left goes on, for the others' shuffles and barriers
        plain = len(counts) == 1 and self.places[spread[0]].span == 1 and not masked
        first = variable(axis_names(spread[0]) if plain else "first", "int64")
        own = within if p.group else ZERO
        start, step = (x * (share * p.run_length) for x in (positions.first(parts), self.parameters.size(parts)))
        loop = outer = For(first, start + own, total, step)
        if p.run_length > 1:  # which part a row joins then depends on its index alone, and not on the padding after it
            run = variable("run", "int64")
            loop = For(first, run + own, smaller(run + share * p.run_length, convert(total, "int64")), integer(share))
            outer = For(run, start, total, step, body=[loop])
        loop.serial = tuning.SHORTEST_RUN
        with code.looping(spread[0], loop, outer):
            index: Expr = first
            live = list(positions.live)
            if masked:
                index = code.let("index", first + within)
                positions.live.append(code.let("present", less(index, total)))
                index = select(positions.live[-1], index, first + self._place_in_run(spread))
            if plain:
                positions.start_at(spread[0], first)
            else:
                self.unflatten(index, counts)
            yield
            positions.live = live
