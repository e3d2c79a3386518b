"""Tells which values outgrow every array of an op, and which short sums among those need never be stored."""

from collections import Counter
from collections.abc import Iterable

from opgen.ir import build
from opgen.ir.graph import Graph, Names
from opgen.ir.nodes import Axis, Node, Op, volume
from opgen.passes import indexing, tuning


class Sizes:
    """Compares a set of axes with the ports of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._ports = [port.axes for port in graph.inputs + graph.outputs]
        self.largest = max(map(volume, self._ports))
        self._twins: dict[Axis, frozenset[Axis]] = {}  # an axis under all of its names
        for node in graph.nodes():
            if node.op is Op.RESHAPE and len(node.over) == len(node.into) == 1:
                names = self._names(*node.over) | self._names(*node.into)
                self._twins |= dict.fromkeys(names, names)

    def _names(self, axis: Axis) -> frozenset[Axis]:
        return self._twins.get(axis, frozenset({axis}))

    def unlike_any_port(self, axes: frozenset[Axis]) -> bool:
        """Sizes that are equal by chance do not hide a wide value: 4,096 tokens are not 4,096 features."""
        wide = 4 * volume(axes, run_time=1) > tuning.WIDEST_UNCUT

        def kinds(axes: Iterable[Axis]) -> Counter[object]:
            return Counter(self._names(a) if wide and a.static else a.size for a in axes if a.size != 1)

        return not any(kinds(axes) <= kinds(port) for port in self._ports)

    def outgrows_ports(self, axes: frozenset[Axis]) -> bool:
        return volume(axes) >= self.largest and self.unlike_any_port(axes)


def unroll_pair_sums(graphs: list[Graph], names: Names) -> list[Graph]:
    """Marks each short sum that is taken for every pair of two arrays' rows, such as a squared distance.

    Written out term by term it is pointwise work. So each kernel that needs it computes it, with the same bits, and the
    pairs are never stored. A product with a very short side is treated as such a sum.
    """
    sizes = Sizes(graphs[-1])

    def rewrite(node: Node) -> Node | None:
        if node.holes:
            return None
        if node.op is Op.DOT and not node.attr:
            a, b = (arg.axes for arg in node.args)
            sides = {a & b & set(node.over): node.axes, a - b: b, b - a: a}
            if any(
                _within(side, tuning.WIDEST_PAIR_PRODUCT) and sizes.outgrows_ports(rest) for side, rest in sides.items()
            ):
                node = build.reduce("sum", build.mul(*node.args), node.over)
        if not (node.op is Op.REDUCE and _within(node.over, tuning.SHORT_AXIS) and sizes.outgrows_ports(node.axes)):
            return node
        if node.attr in ("max", "min"):  # as in a norm; an extreme has the same bits in any order, and needs no mark
            return indexing.term_by_term(node.attr, node.args[0], node.over)
        return build.unrolled_sum(node.args[0], node.over) if node.attr == "sum" else node

    return [graph.rewrite(rewrite, names) for graph in graphs]


def _within(axes: Iterable[Axis], most: int) -> bool:
    return volume(axes, run_time=most + 1) <= most
