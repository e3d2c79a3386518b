"""Brings tiles of operands to shared memory, and names their layout there for the helpers that multiply them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opgen.ir import build
from opgen.ir.nodes import Axes, Axis, Node, Op, volume
from opgen.lower.access import Accessor
from opgen.lower.arithmetic import type_of
from opgen.lower.builder import Scope
from opgen.lower.expressions import ZERO, Address, Call, Expr, Var, address, convert, integer, smaller
from opgen.lower.parameters import Parameters
from opgen.lower.shared import SharedMemory
from opgen.lower.statements import Invoke
from opgen.lower.values import Values
from opgen.passes.tile_shapes import PADDING, padded
from opgen.schedule.memory import Access
from opgen.schedule.operands import run_of
from opgen.schedule.placement import Place

ALIGNMENT = 16  # bytes, of every row that cp.async reads


class SharedTile(NamedTuple):
    """One or two stages of `rows` rows. `width` is padded to whole fragments."""

    base: Var
    rows: int
    width: int

    @classmethod
    def allocate(cls, shared: SharedMemory, name: str, dtype: str, rows: int, width: int, stages: int) -> "SharedTile":
        count = stages * rows * (padded(width) + PADDING)
        return cls(shared.allocate((f"{name}_tile", f"other_{name}_tile"), dtype, count), rows, padded(width))

    @property
    def stride(self) -> int:
        return self.width + PADDING

    def at(self, stage: Expr = ZERO, row: Expr = ZERO, column: Expr = ZERO) -> Address:
        return address(self.base, stage * (self.rows * self.stride), row * self.stride, column)

    def layout(self, *, contracts_rows: bool) -> str:
        return f"{'MNMajor' if contracts_rows else 'KMajor'}<{self.stride}>"

    def load(self, stage: Expr, source: Address, stride: Expr, ends: tuple[Expr, Expr], threads: int) -> Invoke:
        """`ends` count the rows and the columns that the source has from there on."""
        rows, columns = (convert(end, "int32") for end in ends)
        args = (self.at(stage), source, stride, rows, *[columns] * (columns != integer(self.width)))
        copies = self.rows * -(-self.width // 64) * 8 / threads
        return Invoke("load_tile", args, (self.rows, self.width, threads), 3 * copies, 2 * self.rows * self.width)


def stride_along(access: Access, axes: Axes, parameters: Parameters) -> Expr:
    """In elements, from one position of some axes to the next."""
    memory, place = access.memory, run_of(access, axes)
    assert place is not None
    number, within = [(number, within) for number, dim in enumerate(memory.dims) for within in range(len(dim))][place]
    return parameters.stride(memory, number) * volume(memory.dims[number][within + 1 :])


def copy_offset(stride: Expr) -> Expr:
    return Call("copy_offset", (stride,), "int64")


def length_of(axis: Axis, parameters: Parameters) -> Expr:
    """In 32 bits, if its positions are."""
    return convert(parameters.size(axis), type_of(build.iota(axis)))


def remaining(size: Expr, start: Expr, span: int, axis: Axis) -> Expr:
    """How much of a tile from `start` on lies inside its axis."""
    return integer(span) if axis.static and axis.length % span == 0 else smaller(size - start, span)


@contextlib.contextmanager
def at_positions(values: Values, positions: Mapping[Axis, Expr], loop: Axis | None = None) -> Iterator[None]:
    """Meanwhile a thread has just one element along these axes. What it computes along `loop` is then forgotten."""
    code, places = values.code, values.code.places
    before = dict(places)
    places |= dict.fromkeys(positions, Place())
    code.scopes.append(Scope(loop, code.scopes[-1].body, firsts=dict(positions), phase=code.scopes[-1].phase))
    yield
    code.scopes.pop()
    places |= before


class TileOperand:
    """An operand of a product, whose tiles are cut along `axis`."""

    def __init__(self, values: Values, node: Node, width: Axes, axis: Axis, stages: int) -> None:
        access = values.kernel.tiles[node]
        assert access
        self.values, self.access, self.width, self.axis = values, access, width, axis
        self.name, rows = access.memory.name, values.code.places[axis].span
        self.tile = SharedTile.allocate(values.code.shared, self.name, access.memory.dtype, rows, volume(width), stages)

    def locate(self, start: Expr) -> None:
        """Finds this thread's first element in the tile from `start` on."""
        values, parameters = self.values, self.values.positions.parameters
        self.pointer, self.stride = (
            parameters.pointer(self.access.memory),
            stride_along(self.access, (self.axis,), parameters),
        )
        with at_positions(values, {self.axis: start, **dict.fromkeys(self.width, ZERO)}):
            offsets = Accessor(values, self.access, self.pointer).address({}).offsets
        first = sum(offsets, ZERO) + copy_offset(self.stride)
        self.offset = values.code.declare(f"{self.name}_offset", "int64", (), first).var

    def advance(self, tiles: Expr) -> None:
        self.values.code.assign(self.offset, convert(self.stride, "int64") * self.tile.rows * tiles, Op.ADD)

    def load(self, start: Expr, stage: Expr = ZERO) -> None:
        access, axis = self.access, self.axis
        for stored, index in zip(access.memory.axes, access.indices):
            if index.attr == "window" and axis in index.axes:  # which may pass the array's end
                axis, start = stored, start + self.values.at(index.args[1], {})
        size = length_of(axis, self.values.positions.parameters)
        ends = remaining(size, start, self.tile.rows, axis), integer(volume(self.width))
        source = address(self.pointer, self.offset)
        self.values.code.add(self.tile.load(stage, source, self.stride, ends, self.values.code.placement.block))
