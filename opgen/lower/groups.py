"""Lowers a grouped product to a kernel on tensor cores. It finds each group's entries, so the host never waits."""

import contextlib
import math
from collections.abc import Iterator

from opgen.ir.naming import readable
from opgen.ir.nodes import Axes, Axis, Op, volume
from opgen.ir.plan import Count, Launch, resolve
from opgen.ir.printer import formula
from opgen.lower.builder import Builder, variable
from opgen.lower.cleanup import drop_unused
from opgen.lower.expressions import (
    BLOCK,
    ONE,
    THREAD,
    ZERO,
    Apply,
    Call,
    Const,
    Expr,
    Item,
    Load,
    Registers,
    address,
    convert,
    integer,
    less,
    lift,
    select,
    smaller,
)
from opgen.lower.grid import axis_names
from opgen.lower.parameters import HostTable, Parameters
from opgen.lower.shared import SharedMemory
from opgen.lower.statements import Barrier, Case, Declare, For, If, Invoke, KernelCode, Return, StoreVector, variables
from opgen.lower.sweeps import multiply
from opgen.lower.tile_copies import ALIGNMENT, SharedTile, copy_offset, remaining, stride_along
from opgen.passes import tuning
from opgen.passes.tile_shapes import padded
from opgen.schedule.memory import Access
from opgen.schedule.operands import run_of
from opgen.schedule.planner import GroupedProduct

_THREADS = tuning.BLOCK
_ROWS_AT_ONCE = _THREADS // 8  # that the block copies


def lower_grouped(step: GroupedProduct, name: str, host: HostTable) -> tuple[KernelCode, Launch, dict[str, int]]:
    """Also gives the alignment that each buffer needs."""
    writer = (_Entries if step.node.op is Op.GROUPED_DOT else _Matrices)(step, host)
    grid, code, shared = writer.write(), writer.code, writer.code.shared
    body, shape = drop_unused(code.body), writer.shape
    parameters = writer.parameters.used(set(variables(body)))
    alignments = {a.memory.name: ALIGNMENT for a in step.operands} | {
        memory.name: 8 for memory in (*step.sorted, step.result)
    }
    for parameter in (parameter for parameter in parameters if parameter.var.pointer):
        parameter.written, parameter.restrict = parameter.argument.name == step.result.name, True
        parameter.meaning += f", aligned to {ALIGNMENT} bytes" * (alignments[parameter.argument.name] == ALIGNMENT)
    notes = (
        f"tiles of {shape.block_rows} x {shape.columns}, {shape.warps} warps x {shape.rows} rows, on tensor cores",
    )
    arguments = tuple(parameter.argument for parameter in parameters)
    launch = Launch(name, grid, _THREADS, arguments, (step.result.name,), notes, shared.dynamic)
    heading = [f"Launch {readable(' * '.join(map(str, grid)), 'rows')} blocks of {launch.block_text}.", *notes]
    kernel = KernelCode(name, _THREADS, True, heading, parameters, shared.arrays, body)
    kernel.registers = shape.rows * shape.columns // tuning.WARP + 3 * tuning.OTHER_REGISTERS
    kernel.shared_bytes, kernel.products = shared.static + shared.dynamic, (writer.half, writer.flops)
    return kernel, launch, alignments


class _Writer:
    """What the two kinds of product share. A block adds up one tile of the result, in two stages of shared memory."""

    def __init__(self, step: GroupedProduct, host: HostTable) -> None:
        self.step, self.grouping, self.shape = step, step.node.attr, step.placement.tiles.shape  # type: ignore[union-attr]
        self.code, self.parameters = (
            Builder(step.placement, step.order, SharedMemory(declared=False)),
            Parameters(host, step.names),
        )
        self.half, self.groups = self.grouping.precision.operands, volume(self.grouping.groups)
        self.rows, self.columns = volume(self.grouping.rows), volume(self.grouping.columns)
        for access in step.operands:
            self.parameters.pointer(access.memory)
        self.order, self.begin, self.end = map(self.parameters.pointer, step.sorted)
        self.stage = variable("stage", "int32")
        self.group_names = axis_names(self.grouping.groups[0]) if len(self.grouping.groups) == 1 else ("group",)

    def tile(self, access: Access, rows: int, width: int) -> SharedTile:
        return SharedTile.allocate(self.code.shared, access.memory.name, self.half, rows, width, 2)

    def entries(self, case: Case) -> int:
        return math.prod(resolve(axis.size, case.sizes) for axis in self.grouping.entries)

    def padded_entries(self, case: Case, tile: int) -> int:
        """The last tile of a group is half full on average."""
        entries = self.entries(case)
        return max(entries + min(entries, self.groups) * tile // 2, min(entries, self.groups) * tile)

    def first_of(self, axes: Axes, span: int, number: Expr) -> Expr:
        return self.code.let(axis_names(axes[-1], "first_{}"), number * span, "int32") if volume(axes) > span else ZERO

    def left(self, count: int, first: Expr, span: int) -> Expr:
        return integer(count) if count <= span else remaining(integer(count), first, span, Axis("", count))

    def offset(self, access: Access, entry: Expr, width: Axes) -> Expr:
        """Of an entry's row in an operand."""
        positions, axes = dict[Axis, Expr](), self.grouping.entries
        for axis in reversed(axes):
            size = self.parameters.size(axis)
            positions[axis], entry = entry % size if axis != axes[0] else entry, entry // size
        return self.fixed(access, width, positions)

    def fixed(self, access: Access, free: Axes, positions: dict[Axis, Expr]) -> Expr:
        """The offset of the element at these positions, and at 0 along the `free` axes."""
        memory, total = access.memory, lift(0)
        places = [(number, dim[within + 1 :]) for number, dim in enumerate(memory.dims) for within in range(len(dim))]
        for place, (number, inner) in enumerate(places):
            axis, start = access.along(place) or (None, access.indices[place])
            index = (positions[axis] if axis and axis not in free else ZERO) + int(start.attr)
            total += index * (self.parameters.stride(memory, number) * volume(inner))
        return total

    @contextlib.contextmanager
    def own_rows(self, count: int) -> Iterator[tuple[Expr, Expr]]:
        """The number of each row of a tile that the thread helps to copy, among those and in the tile."""
        with self.code.counting(count // _ROWS_AT_ONCE) as number:
            yield number, THREAD // 8 + number * _ROWS_AT_ONCE

    def load_row(self, tile: SharedTile, stage: Expr, row: Expr, source: tuple[Access, Expr], *ends: Expr) -> None:
        start = address(self.parameters.pointer(source[0].memory), source[1], THREAD % 8 * 8)
        copies = -(-tile.width // 64)
        self.code.add(
            Invoke(
                "load_row",
                (tile.at(stage, row, THREAD % 8 * 8), start, *ends),
                (tile.width,),
                3 * copies,
                2 * tile.width * _ROWS_AT_ONCE,
            )
        )

    def start_sums(self) -> None:
        code, shape = self.code, self.shape
        self.warp_row = code.let("warp_row", THREAD // tuning.WARP * shape.rows, "int32")
        self.sums = variable((self.step.result.name, "sums"), "float32", (shape.rows // 8, shape.columns // 4))
        code.add(Declare(self.sums, ZERO))
        code.add(Declare(self.stage, ZERO))

    def wait(self) -> None:
        self.code.add(Invoke("wait_for_copies", ()))
        self.code.add(Barrier(0))

    def multiply(self, left: tuple[Expr, str], right: SharedTile, depth: int, *, right_by_rows: bool) -> None:
        args = Registers(Item(self.sums, (ZERO, ZERO), "float32"), "float32"), left[0], right.at(self.stage)
        layouts = left[1], right.layout(contracts_rows=right_by_rows)
        self.code.add(multiply("multiply_tiles", args, (self.shape.rows, self.shape.columns, depth), layouts))
        self.code.assign(self.stage, ONE - self.stage)
        self.code.end_phase("Add this tile's terms, and go on to the other stage")

    @contextlib.contextmanager
    def each_row(self) -> Iterator[tuple[Expr, Expr]]:
        """Each of the thread's rows of sums: its number, and its place in the tile."""
        with self.code.counting(self.shape.rows // 8) as number:
            yield number, self.code.let("row", self.warp_row + THREAD % tuning.WARP // 4 + number * 8, "int32")

    def store_row(self, number: Expr, row: Expr, first_column: Expr) -> None:
        code, result = self.code, self.parameters.pointer(self.step.result)
        with code.counting(self.shape.columns // 4, 2) as register:
            inside = [less(first_column + register * 4, self.columns)] * (self.columns % self.shape.columns != 0)
            with code.when(inside):
                target = address(result, row * self.columns, first_column + THREAD % 4 * 2 + register * 4)
                code.add(StoreVector(target, Registers(Item(self.sums, (number, register), "float32"), "float32"), 2))

    def describe(self) -> str:
        known = {arg: memory.name for arg, memory in zip(self.step.node.args, self.step.reads)}
        return f"{self.step.result.name} = {formula(self.step.node, known | {self.step.node.args[2]: 'ids'})}"


class _Entries(_Writer):
    """Each entry's row times its group's matrix. A block takes one tile of a group's entries."""

    def write(self) -> tuple[Count, ...]:
        code, grouping, shape, (x, stack) = self.code, self.grouping, self.shape, self.step.operands
        span, column_tiles = shape.block_rows, -(-self.columns // shape.columns)
        first_column = self.first_of(grouping.columns, shape.columns, BLOCK % column_tiles)
        tile = code.let("tile", BLOCK // column_tiles, "int64")
        group = code.let(
            self.group_names, Call("group_of_tile", (self.begin, integer(self.groups), tile), "int64", (span,))
        )
        begin = code.let("begin", Load(address(self.begin, group), "int64"))
        first = code.let("first", begin + (tile - begin // span - group) * span)
        count = code.let("count", Load(address(self.end, group), "int64") - first)
        code.add(If(Apply(Op.LE, (count, ZERO), "bool"), [Return()]))
        code.end_phase("The block's tile: `count` entries of one group, from `first` on in the sorted order")

        offsets = variable(f"{x.memory.name}_offsets", "int64", (span // _ROWS_AT_ONCE,))
        code.add(Declare(offsets))
        with self.own_rows(span) as (number, row):
            entry = code.let(
                "entry", Load(address(self.order, first + smaller(convert(row, "int64"), count - 1)), "int64")
            )
            code.assign(Item(offsets, (number,), "int64"), self.offset(x, entry, grouping.rows))
        code.end_phase("Where the rows lie that this thread helps to copy. Past the count, the last one is repeated")

        depth = min(tuning.GROUPED_DEPTH, padded(self.rows))
        by_rows = run_of(stack, grouping.columns) == len(stack.indices) - 1
        left, right = self.tile(x, span, depth), self.tile(stack, *(depth, shape.columns)[:: 1 if by_rows else -1])
        strides = [stride_along(stack, axes, self.parameters) for axes in (grouping.rows, grouping.columns)]
        matrix = group * stride_along(stack, grouping.groups, self.parameters) + first_column * strides[1]
        matrix += self.fixed(stack, (*stack.axes,), {}) + copy_offset(strides[not by_rows])
        matrix = code.let(f"{stack.memory.name}_offset", matrix, "int64")

        def load(start: Expr, stage: Expr) -> None:
            ends = self.left(self.rows, start, depth), self.left(self.columns, first_column, shape.columns)
            with self.own_rows(span) as (number, row):
                self.load_row(
                    left, stage, row, (x, Item(offsets, (number,), "int64") + start), Const(True, "bool"), ends[0]
                )
            source = address(self.parameters.pointer(stack.memory), matrix, start * strides[0])
            code.add(right.load(stage, source, strides[not by_rows], ends if by_rows else (ends[1], ends[0]), _THREADS))

        self.start_sums()
        load(ZERO, ZERO)
        code.end_phase("Start to copy the first tiles")
        start = variable(axis_names(grouping.rows[-1]), "int32")
        with code.looping(None, For(start, ZERO, integer(self.rows), integer(depth), unroll=False)):
            self.wait()
            if self.rows > depth:
                with code.when([less(start + depth, self.rows)]):
                    load(code.let("next", start + depth), ONE - self.stage)
            code.end_phase("Wait for these tiles, and start to copy the next")
            own = left.at(self.stage, self.warp_row), left.layout(contracts_rows=False)
            self.multiply(own, right, depth, right_by_rows=by_rows)
        code.end_phase(self.describe())

        with self.each_row() as (number, row), code.when([less(row, count)]):
            self.store_row(number, code.let("entry", Load(address(self.order, first + row), "int64")), first_column)
        code.end_phase("Each row goes back to its entry's place")
        tiles = Count(tuple((axis.size, 1) for axis in grouping.entries), span, plus=self.groups)
        return tiles, *[Count(((column_tiles, 1),))] * (column_tiles > 1)

    def flops(self, case: Case) -> int:
        depth, columns = min(tuning.GROUPED_DEPTH, padded(self.rows)), self.shape.columns
        sides = -(-self.rows // depth) * depth * -(-self.columns // columns) * columns
        return 2 * self.padded_entries(case, self.shape.block_rows) * sides


class _Matrices(_Writer):
    """Each group's sum of outer products. A block takes one tile of its matrix, and goes through all its entries."""

    def write(self) -> tuple[Count, ...]:
        code, grouping, shape, depth = self.code, self.grouping, self.shape, tuning.GROUPED_DEPTH
        row_tiles, column_tiles = -(-self.rows // shape.block_rows), -(-self.columns // shape.columns)
        first_column = self.first_of(grouping.columns, shape.columns, BLOCK % column_tiles)
        first_row = self.first_of(grouping.rows, shape.block_rows, BLOCK // column_tiles % row_tiles)
        group = code.let(self.group_names, BLOCK // (row_tiles * column_tiles), "int64")
        begin, end = (
            code.let(name, Load(address(p, group), "int64")) for name, p in (("begin", self.begin), ("end", self.end))
        )
        code.end_phase("The block's tile of one group's matrix, and that group's run of the sorted entries")

        sides = ((grouping.rows, first_row, shape.block_rows), (grouping.columns, first_column, shape.columns))
        tiles = [self.tile(access, depth, span) for access, (_, _, span) in zip(self.step.operands, sides)]
        entries = variable("entries", "int64", (depth // _ROWS_AT_ONCE,))

        def find(start: Expr) -> None:
            with self.own_rows(depth) as (number, row):
                found = select(less(start + row, end), Load(address(self.order, start + row), "int64"), integer(-1))
                code.assign(Item(entries, (number,), "int64"), found)

        def load(stage: Expr) -> None:
            with self.own_rows(depth) as (number, row):
                listed = Item(entries, (number,), "int64")
                present = code.let("present", Apply(Op.LE, (ZERO, listed), "bool"))
                entry = code.let("entry", select(present, listed, ZERO), "uint64")
                for access, tile, (axes, first, span) in zip(self.step.operands, tiles, sides):
                    columns = self.left(volume(axes), first, span)
                    self.load_row(
                        tile, stage, row, (access, self.offset(access, entry, axes) + first), present, columns
                    )

        self.start_sums()
        code.add(Declare(entries))
        find(begin)
        load(ZERO)
        find(begin + depth)
        code.end_phase("Start to copy the first tiles. An entry of -1 gives a row of zeros")
        first = variable("first", "int64")
        with code.looping(None, For(first, begin, end, integer(depth), False, expected=self._run_length)):
            self.wait()
            with code.when([less(first + depth, end)]):
                load(ONE - self.stage)
            find(first + 2 * depth)
            code.end_phase("Wait for these tiles, start to copy the next, and look up the entries of those after them")
            own = tiles[0].at(self.stage, column=self.warp_row), tiles[0].layout(contracts_rows=True)
            self.multiply(own, tiles[1], depth, right_by_rows=True)
        code.add(Invoke("wait_for_copies", ()))
        code.end_phase(self.describe())

        with (
            self.each_row() as (number, row),
            code.when([less(first_row + row, self.rows)] * (self.rows % shape.block_rows != 0)),
        ):
            self.store_row(number, group * self.rows + first_row + row, first_column)
        code.end_phase(f"Store {self.step.result.name}. A group with no entries has zeros")
        return (Count(((self.groups * row_tiles * column_tiles, 1),)),)

    def _run_length(self, case: Case) -> tuple[float, float]:
        return (self.entries(case) / self.groups,) * 2

    def flops(self, case: Case) -> int:
        rows, columns = self.shape.block_rows, self.shape.columns
        sides = -(-self.rows // rows) * rows * -(-self.columns // columns) * columns
        return 2 * self.padded_entries(case, tuning.GROUPED_DEPTH) * sides
