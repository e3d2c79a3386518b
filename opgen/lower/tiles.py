"""Lowers a kernel with products on tensor cores: its loop over tiles. `Sweeps` does the work on one of them."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Mapping

from opgen.ir import build
from opgen.ir.naming import readable
from opgen.ir.nodes import Axis, Node, Op, volume
from opgen.ir.plan import resolve
from opgen.lower import collectives
from opgen.lower.arithmetic import type_of
from opgen.lower.builder import Array, variable
from opgen.lower.cleanup import hoist_offsets
from opgen.lower.expressions import (
    ONE,
    THREAD,
    ZERO,
    Apply,
    Call,
    Const,
    Expr,
    Var,
    address,
    all_of,
    convert,
    equal,
    integer,
    less,
    smaller,
)
from opgen.lower.grid import axis_names
from opgen.lower.lowering import Lowering
from opgen.lower.positions import Positions
from opgen.lower.statements import Barrier, Case, Comment, Declare, For, If, Invoke, LoadVector, Store, While
from opgen.lower.sweeps import Sweeps
from opgen.lower.tile_copies import ALIGNMENT, TileOperand, at_positions, length_of
from opgen.lower.tile_masks import TileMasks
from opgen.passes import intervals, tile_shapes
from opgen.passes.tuning import WARP
from opgen.schedule.kernel import Kernel, computed_indices


class TileLowering(Lowering):
    def __init__(
        self, kernel: Kernel, positions: Positions, names: Mapping[Node, str], optional: Collection[str]
    ) -> None:
        super().__init__(kernel, positions, names, optional)
        tiles = self.code.placement.tiles
        assert tiles
        self.tiles, self.row, self.column = tiles, tiles.row, tiles.column
        self.looped = self.column in self.code.loops
        self.spans = {axis: self.code.places[axis].span for axis in (self.row, self.column)}
        self.masks = TileMasks(self.values, self.need, self.spans)
        self.operands = {
            (node, width): TileOperand(self.values, node, width, axis, 2 if axis in self.code.loops else 1)
            for node, width in tile_shapes.operands(n for n in kernel.nodes if n not in kernel.loads)
            for axis in node.axes.intersection(self.spans)
        }
        self.alignments |= {operand.access.memory.name: ALIGNMENT for operand in self.operands.values()}
        self.in_place.clear()
        self.values.inlined -= set(tiles.staged)
        self.starts: dict[Axis, Expr] = {}  # of the tile
        self.stage: Expr = ZERO
        self._staged: dict[Node, Var] = {}  # the shared array of each value that is one for each column
        self._reading_staged = False

    def lower(self, block: Expr) -> None:
        code = self.code
        self._find_tile(block)
        sweeps = Sweeps(self.values, self.need, self.operands, self.warp_row)
        code.end_phase("The running results for this thread's rows")
        if self.looped:
            self._locate(self.row, self.starts[self.row])
            self._load_tiles(self.row, self.starts[self.row])
            code.end_phase(f"Start to copy the block's rows of {self._names(self.row)}")
        with contextlib.ExitStack() as loops:
            for axis in (axis for axis in code.loops if axis != self.column):
                index = variable(axis_names(axis), type_of(build.iota(axis)))
                loops.enter_context(code.looping(axis, For(index, ZERO, self._size(axis), unroll=False)))
                self.positions.start_at(axis, index)
            self.masks.prepare()
            self._over_tiles(sweeps) if self.looped else self._one_tile(sweeps)
        if outer := [readable(axis) for axis in code.loops if axis != self.column]:
            code.end_phase(f"For each {' and '.join(outer)}")
        sweeps.finish()
        self.run(self._take(self.pending))

    def _size(self, axis: Axis) -> Expr:
        return self.positions.parameters.size(axis)

    def _length(self, axis: Axis) -> Expr:
        return length_of(axis, self.positions.parameters)

    def _names(self, axis: Axis) -> str:
        return " and ".join(dict.fromkeys(each.name for each in self.operands.values() if each.axis == axis))

    def _find_tile(self, block: Expr) -> None:
        code, positions, rows = self.code, self.positions, self.code.roles.rows
        for axis in reversed(rows):
            span, dtype = code.places[axis].span, type_of(build.iota(axis))
            count = (self._size(axis) + (span - 1)) // span
            if not axis.static:  # there are fewer than 2^31 blocks
                count = code.let(axis_names(axis, "{}_tiles"), count, "int32") if span > 1 else convert(count, "int32")
            own, block = block % count if axis != rows[0] else block, block // count
            if span > 1:
                self.starts[axis] = code.let(axis_names(axis, "first_{}"), convert(own, dtype) * span, dtype)
            elif axis.size != 1:
                positions.start_at(axis, code.let(axis_names(axis), own, "int32"))
        shape = self.tiles.shape
        self.warp_row = code.let("warp_row", THREAD // WARP * shape.rows, "int32") if shape.warps > 1 else ZERO
        row = self.starts[self.row] + self.warp_row + THREAD % WARP // 4
        positions.start_at(self.row, code.let(axis_names(self.row), row, type_of(build.iota(self.row))))
        for axis in (axis for axis in code.roles.tile if code.places[axis].threads > 1):
            positions.start_at(axis, code.let(axis_names(axis), THREAD % 4 * code.places[axis].vector))
        if not self.looped:
            self._start_columns(self.starts[self.column])
        code.end_phase("The block's tile, of which a thread has every eighth row and two of every eight columns")

    def _start_columns(self, start: Expr) -> None:
        self.positions.start_at(self.column, self.code.let(axis_names(self.column), start + THREAD % 4 * 2, start.type))

    def _locate(self, axis: Axis, start: Expr) -> None:
        for operand in (operand for operand in self.operands.values() if operand.axis == axis):
            self.need(computed_indices(operand.access))
            operand.locate(start)

    def _load_tiles(self, axis: Axis, start: Expr, stage: Expr = ZERO) -> None:
        for operand in (operand for operand in self.operands.values() if operand.axis == axis):
            operand.load(start, stage)

    def _test(self, condition: Node, start: Expr) -> Expr:
        ends = {}
        for axis, first in {self.row: self.starts[self.row], self.column: start}.items():
            last = first + (self.spans[axis] - 1)
            inside = axis == self.column and self.looped and condition is self.masks.always  # as `_whole` tests
            clamped = self.positions.overhangs(axis) and not inside
            ends[axis] = first, smaller(last, self._length(axis) - 1) if clamped else last
        return self.masks.test(condition, ends)

    def _whole(self, start: Expr) -> Expr:
        """Whether a tile needs no mask."""
        inside = Apply(Op.LE, (start, self._length(self.column) - self.spans[self.column]), "bool")
        if self.masks.always is build.FALSE:
            return Const(False, "bool")
        tests = [self._test(self.masks.always, start)] * (self.masks.always is not build.TRUE)
        tests += [inside] * (self.looped and self.positions.overhangs(self.column))
        return all_of(tests) if tests else Const(True, "bool")

    def _wait(self) -> None:
        self.code.add(Invoke("wait_for_copies", ()))
        self.code.add(Barrier(0))

    def _one_tile(self, sweeps: Sweeps) -> None:
        """For results that keep both tiled axes."""
        code, start = self.code, self.starts[self.column]
        skips = self.masks.ever is not build.TRUE
        with (
            code.looping(code.loops[-1], If(self._test(self.masks.ever, start))) if skips else contextlib.nullcontext()
        ):
            for axis in self.spans:
                self._locate(axis, self.starts[axis])
                self._load_tiles(axis, self.starts[axis])
            self._wait()
            masked = _negated(self._whole(start))
            code.end_phase(f"Copy the tiles of {self._names(self.row)} and {self._names(self.column)}")
            sweeps.add_tile(ZERO, masked)
            if code.loops:
                code.add(Barrier(0))

    def _start_of(self, tile: Expr) -> Expr:
        return convert(tile, type_of(build.iota(self.column))) * self.spans[self.column]

    def _range(self) -> tuple[Expr, Expr]:
        """The first tile that the masks leave, and the end of the last."""
        code, span = self.code, self.spans[self.column]
        count = (self._size(self.column) + (span - 1)) // span
        count = count if isinstance(count, Const) else code.let("n_tiles", count, "int32")
        if self.masks.ever is build.TRUE:
            return ZERO, count
        first, end = (
            code.declare(name, "int32", (), start) for name, start in (("first_tile", count), ("end_tile", ZERO))
        )
        tile = variable("tile", "int32")
        with (
            code.inside(For(tile, THREAD % WARP, count, integer(WARP), unroll=False)),
            code.when([self._test(self.masks.ever, self._start_of(tile))]),
        ):
            code.assign(first.var, smaller(first.var, tile))
            code.assign(end.var, tile + 1)
        collectives.combine(code, "min", first, WARP - 1)
        collectives.combine(code, "max", end, WARP - 1)
        code.end_phase(f"The tiles of {readable(self.column)} that the mask leaves, which the lanes look for together")
        return first.var, end.var

    def _over_tiles(self, sweeps: Sweeps) -> None:
        """Each iteration starts the copies for the next tile, into the other stage, before it works on its own."""
        code, column, (first, end) = self.code, self.column, self._range()
        self.stage = stage = variable("stage", "int32")
        code.add(Declare(stage, ZERO))
        gaps = self.masks.ever is not build.TRUE and not intervals.is_one_run(self.masks.visible, column)
        step = code.declare("step", "int32", (), ONE).var if gaps else ONE
        self._locate(column, self._start_of(first))
        with self._if(less(first, end)):
            self._load_tiles(column, self._start_of(first))
            self._store_staged(self._compute_staged(self._start_of(first)), ZERO)
        code.end_phase(f"Start to copy the first tile of {self._names(column)}")
        tile = code.declare("tile", "int32", (), first).var
        with self._each_tile(tile, end, step) as masked:
            self._wait()
            following = self._next_tile(tile, end, step) if isinstance(step, Var) else tile + 1
            ahead = code.let(axis_names(column, "next_{}"), self._start_of(following))
            with self._if(less(following, end)):
                for operand in (operand for operand in self.operands.values() if operand.axis == column):
                    operand.advance(step)
                self._load_tiles(column, ahead, ONE - stage)
            staged = self._compute_staged(ahead)
            code.end_phase("Wait for this tile, and start to copy the next")
            self._start_columns(self._start_of(tile))
            with self._with_staged():
                sweeps.add_tile(stage, masked)
            self._store_staged(staged, ONE - stage)
            code.assign(stage, ONE - stage)
        self._wait() if len(code.loops) > 1 else code.add(Invoke("wait_for_copies", ()))
        code.end_phase(f"Sweep along {readable(column)}, {self.spans[column]} at a time")

    @contextlib.contextmanager
    def _each_tile(self, tile: Var, end: Expr, step: Expr) -> Iterator[Expr]:
        """Gives whether the tile needs its mask. If only some do, the CUDA compiler makes a loop for each kind."""
        code, whole = self.code, self._whole(self._start_of(tile))
        inner = outer = While(less(tile, end), expected=self.masks.count)
        masked = _negated(whole)
        if not isinstance(whole, Const):
            whole, masked = code.declare("whole", "bool", (), whole).var, variable("masked", "int32")
            alike = Apply(Op.NOT, (equal(whole, masked),), "bool")
            inner = While(all_of([less(tile, end), alike]), expected=self._half_of_the_tiles)
            note = Comment(("Whole and masked tiles come in runs. Unrolling gives each kind its own loop.",))
            outer = While(less(tile, end), [note, For(masked, ZERO, integer(2), unroll=True, body=[inner])])
        with code.looping(self.column, inner, outer):
            yield masked
            code.assign(tile, step, Op.ADD)
            if isinstance(whole, Var):
                code.assign(whole, self._whole(self._start_of(tile)))
            code.end_phase("On to the next tile, in the other stage")
            with code.before_loop():
                code.end_phase("The first tile, and what is the same in every one")
        hoist_offsets(code.scopes[-1].body, outer, [p.var for p in self.positions.parameters.declared.values()])

    def _half_of_the_tiles(self, case: Case) -> tuple[float, float]:
        usual, most = self.masks.count(case)
        return usual / 2, most / 2

    def _if(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return self.code.looping(None, If(condition))

    def _next_tile(self, tile: Var, end: Expr, step: Var) -> Expr:
        """For a mask that leaves gaps."""
        code, later = self.code, variable("later", "int32")
        found = code.declare("next_tile", "int32", (), end).var
        with (
            code.inside(For(later, tile + 1, found, unroll=False, expected=lambda _: (1, 1))),
            code.when([self._test(self.masks.ever, self._start_of(later))]),
        ):
            code.assign(found, later)
        code.assign(step, found - tile)
        return found

    # Values that are one for each column

    def _own_slots(self) -> list[Expr]:
        span, block = self.spans[self.column], self.code.placement.block
        return [THREAD % span] if span <= block else [THREAD + first for first in range(0, span, block)]

    def _compute_staged(self, start: Expr) -> list[tuple[Node, Expr, Expr]]:
        """Each value at each of the thread's columns of a tile. Past the axis's end it repeats the last."""
        code, found = self.code, []
        for own in self._own_slots() if self.tiles.staged else ():
            position = smaller(start + Call("staged_column", (own,), "int32"), self._length(self.column) - 1)
            position = code.let(axis_names(self.column, "own_{}"), position, start.type)
            with at_positions(self.values, {self.column: position}, self.column):
                self.need(self.tiles.staged)
                found += [(node, own, self.values.at(node, {})) for node in self.tiles.staged]
        return found

    def _store_staged(self, found: list[tuple[Node, Expr, Expr]], stage: Expr) -> None:
        code, span = self.code, self.spans[self.column]
        with code.when([less(THREAD, span)] * (bool(found) and span < code.placement.block)):
            for node, own, value in found:
                if node not in self._staged:
                    names = tuple(f"{name}_tile" for name in self.values.names_of(node))
                    self._staged[node] = code.shared.allocate(names, type_of(node), 2 * span)
                code.add(Store(address(self._staged[node], stage * span, own), convert(value, type_of(node))))

    @contextlib.contextmanager
    def _with_staged(self) -> Iterator[None]:
        sweeps = self.passes
        self.passes, self._reading_staged = [*sweeps, *self._staged], True  # `need` does not look into these
        yield
        self.passes, self._reading_staged = sweeps, False

    def _define(self, node: Node) -> None:
        if not (self._reading_staged and node in self._staged):
            return super()._define(node)
        code, column = self.code, self.column
        array: Array = code.declare(self.values.names_of(node), type_of(node), (column,))
        with code.each((column,), {column: 4}) as element:
            offsets = self.stage * self.spans[column], THREAD % 4 * 4, element[column] * 4
            code.add(LoadVector(array.registers(element), address(self._staged[node], *offsets), 4))
        return self.values.keep(node, array)

    def flops(self, case: Case) -> int:
        """Of all the launch's products, with their padding."""
        products = [node for node in self.kernel.nodes if node not in self.kernel.loads]
        width = sum(tile_shapes.padded(volume(node.over)) for node in products if node.op is Op.PAIR_DOT)
        width += sum(volume(node.into) for node in products if node.op is Op.PAIR_PRODUCT)
        length = functools.partial(resolve, sizes=case.sizes)
        others = {*self.code.roles.rows, *self.code.loops} - set(self.spans)
        blocks = math.prod(length(axis.size) for axis in others) * -(-length(self.row.size) // self.spans[self.row])
        return round(2 * math.prod(self.spans.values()) * width * blocks * self.masks.count(case)[0])


def _negated(condition: Expr) -> Expr:
    return Const(not condition.value, "bool") if isinstance(condition, Const) else Apply(Op.NOT, (condition,), "bool")
