"""Tells which values outgrow every array of an op, and which short sums among those need never be stored."""

from collections import Counter
from collections.abc import Iterable

from opgen.ir import build
from opgen.ir.graph import Graph, Names
from opgen.ir.nodes import Axis, Node, Op, volume
from opgen.passes import tuning


class Sizes:
    """Compares a set of axes with the ports of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._ports = [Counter(axis.size for axis in port.axes) for port in graph.inputs + graph.outputs]
        self._largest = max(volume(port.axes) for port in graph.inputs + graph.outputs)

    def unlike_any_port(self, axes: Iterable[Axis]) -> bool:
        sizes = Counter(axis.size for axis in axes if axis.size != 1)
        return not any(sizes <= port for port in self._ports)

    def outgrows_ports(self, axes: frozenset[Axis]) -> bool:
        return volume(axes) > self._largest and self.unlike_any_port(axes)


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
        if node.op is Op.REDUCE and node.attr == "sum" and _within(node.over, tuning.SHORT_AXIS):
            return build.unrolled_sum(node.args[0], node.over) if sizes.outgrows_ports(node.axes) else node
        return node

    return [graph.rewrite(rewrite, names) for graph in graphs]


def _within(axes: Iterable[Axis], most: int) -> bool:
    return volume(axes, run_time=most + 1) <= most
