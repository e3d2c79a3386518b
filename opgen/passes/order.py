"""The order of a graph's axes in memory."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import networkx as nx

from opgen.ir.graph import Graph
from opgen.ir.nodes import Axes, Axis, Node, Op, ordered, volume


class AxisOrder:
    """One order for all axes, outermost first, that agrees with the ports as far as they agree with each other."""

    def __init__(self, graph: Graph) -> None:
        before = nx.DiGraph()
        ports = sorted((port.axes for port in graph.inputs + graph.outputs), key=lambda axes: -volume(axes))
        nodes = graph.nodes()
        for axes in (*ports, *(node.into for node in nodes if node.op is Op.GROUPED_DOT), *_rows_of_products(nodes)):
            before.add_nodes_from(axes)
            for outer, inner in itertools.pairwise(axes):
                if not before.has_edge(outer, inner) and not nx.has_path(before, inner, outer):
                    before.add_edge(outer, inner)
        seen = {axis: number for number, axis in enumerate(before)}
        order = nx.lexicographical_topological_sort(before, key=lambda axis: (axis.static, seen[axis]))
        self._ranks = {axis: number for number, axis in enumerate(order)}

    def _rank(self, axis: Axis) -> int:
        """A window lies where its axis does. Any other axis that no port has is outermost, unless its size is known."""
        if axis in self._ranks:
            return self._ranks[axis]
        whole = (rank for known, rank in self._ranks.items() if axis.name == f"{known.name}'within")
        return next(whole, len(self._ranks) if axis.static else -1)

    def __call__(self, axes: Iterable[Axis]) -> Axes:
        def rank(axis: Axis) -> tuple[int, str, str]:
            return self._rank(axis), axis.name, f"{axis.size} {axis.kind}"

        return tuple(sorted(axes, key=rank))

    def ending_in(self, axes: Axes) -> "AxisOrder":
        twin = copy.copy(self)
        twin._ranks = self._ranks | {axis: 2 * len(self._ranks) + 2 + number for number, axis in enumerate(axes)}
        return twin

    def with_renamed(self, renames: Mapping[Axis, Axis]) -> "AxisOrder":
        """An order in which each new axis stands where its old one does."""
        twin = copy.copy(self)
        twin._ranks = self._ranks | {new: self._ranks[old] for old, new in renames.items() if old in self._ranks}
        return twin


def _rows_of_products(nodes: Sequence[Node]) -> Iterator[Axes]:
    """Where no port decides, a softmax, a ranking or a gather of a product's result should run along memory."""
    products = {node.axes for node in nodes if node.op is Op.DOT}
    for node in nodes:
        along_rows = node.op in (Op.TOP_K, Op.ARGSORT, Op.GATHER) or (node.op is Op.REDUCE and node.attr == "peak")
        if along_rows and node.args[0].axes in products:
            yield from itertools.product(ordered(node.args[0].axes.difference(node.over)), node.over)


def dot_layouts(node: Node, order: AxisOrder) -> list[Axes]:
    """The orders of axes in which a product of matrices can write a dot, the preferred one first."""
    a, b = (arg.axes.difference(node.over) for arg in node.args)
    layouts = [order(a & b) + order(first - second) + order(second - first) for first, second in ((a, b), (b, a))]
    return sorted(layouts, key=lambda layout: layout[-1] != order(node.axes)[-1])
