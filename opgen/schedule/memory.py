"""Where values lie in global memory, and how a kernel reaches them."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import networkx as nx

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Port
from opgen.ir.nodes import Axes, Axis, Node, Op, volume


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

    def along(self, place: int) -> tuple[Axis, int] | None:
        """The axis and the offset, if one index is just an axis's position plus a constant and no other has it."""
        index, offset = self.indices[place], 0
        if index.op is Op.ADD and index.args[1].op is Op.CONST:
            index, offset = index.args[0], index.args[1].attr
        axis = build.direct_axis(index)
        return (axis, offset) if axis and sum(axis in other.axes for other in self.indices) == 1 else None


def unique(stem: str, taken: set[str]) -> str:
    """A buffer's name, which joins those that are taken."""
    name = next(name for count in itertools.count(1) if (name := f"{stem}_{count}" if count > 1 else stem) not in taken)
    taken.add(name)
    return name


class AxisOrder:
    """One order for all axes, outermost first, that agrees with the ports as far as they agree with each other."""

    def __init__(self, graph: Graph) -> None:
        before = nx.DiGraph()
        for port in sorted(graph.inputs + graph.outputs, key=lambda port: -volume(port.axes)):
            before.add_nodes_from(port.axes)
            for outer, inner in zip(port.axes, port.axes[1:]):
                if not before.has_edge(outer, inner) and not nx.has_path(before, inner, outer):
                    before.add_edge(outer, inner)
        seen = {axis: number for number, axis in enumerate(before)}
        order = nx.lexicographical_topological_sort(before, key=lambda axis: (axis.static, seen[axis]))
        self._ranks = {axis: number for number, axis in enumerate(order)}

    def __call__(self, axes: Iterable[Axis]) -> Axes:
        def rank(axis: Axis) -> tuple[int, str, str]:
            return self._ranks.get(axis, len(self._ranks) if axis.static else -1), axis.name, str(axis.size)

        return tuple(sorted(axes, key=rank))

    def buffer(self, name: str, value: Node) -> Memory:
        return Memory(name, build.storage(value), tuple((axis,) for axis in self(value.axes)))
