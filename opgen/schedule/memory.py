"""Where values lie in global memory, and how a kernel reaches them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from opgen.ir import build, dtypes
from opgen.ir.graph import Port
from opgen.ir.naming import first_free
from opgen.ir.nodes import Axes, Axis, Node, Op, volume
from opgen.passes.order import AxisOrder


class Memory(NamedTuple):
    """A buffer. A `strided` one comes with a run-time stride for each dimension but its last."""

    name: str
    dtype: str
    dims: tuple[Axes, ...]
    strided: bool = False

    @classmethod
    def of(cls, port: Port, *, strided: bool = False) -> "Memory":
        return cls(port.name, port.dtype, port.dims, strided)

    @property
    def axes(self) -> Axes:
        return tuple(axis for dim in self.dims for axis in dim)

    @property
    def shape(self) -> tuple[int | str, ...]:
        return Port(self.name, self.dtype, self.dims).shape


class Store(NamedTuple):
    memory: Memory
    value: Node


class Access(NamedTuple):
    """A load or a store: the index along each axis of its buffer, outermost first."""

    memory: Memory
    indices: tuple[Node, ...]

    @classmethod
    def at(cls, memory: Memory, indices: Mapping[Axis, Node] = {}) -> "Access":
        return cls(memory, tuple(indices.get(axis) or build.iota(axis) for axis in memory.axes))

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(index.axes for index in self.indices))

    @property
    def bytes(self) -> int:
        return volume(self.axes) * dtypes.itemsize(self.memory.dtype)

    def along(self, place: int) -> tuple[Axis, Node] | None:
        """The axis and the start, if one index is just an axis's position plus a start, and no other has that axis."""
        index, start = self.indices[place], build.const(0, "int64")
        if index.op is Op.ADD and (index.args[1].op is Op.CONST or index.attr == "window"):
            index, start = index.args
        axis = build.direct_axis(index)
        return (axis, start) if axis and sum(axis in other.axes for other in self.indices) == 1 else None


def unique(names: Iterable[str], taken: set[str]) -> str:
    """A buffer's name, which joins those that are taken."""
    name = first_free(names, taken)
    taken.add(name)
    return name


def buffer_for(value: Node, order: AxisOrder, name: str = "") -> Memory:
    return Memory(name, build.storage(value), tuple((axis,) for axis in order(value.axes)))
