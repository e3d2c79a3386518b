"""The last passes over a graph. They leave only nodes that a kernel or a library call can compute."""

import functools

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph
from opgen.ir.nodes import Node, Op
from opgen.passes import indexing
from opgen.passes.order import AxisOrder
from opgen.passes.prefixes import as_prefix_sum
from opgen.passes.spread import Spreader


def find_prefix_sums(graph: Graph) -> Graph:
    return graph.rewrite(functools.partial(as_prefix_sum, order=AxisOrder(graph), nodes=graph.nodes()), graph.names)


def lower_indexing(graph: Graph) -> Graph:
    spreader = Spreader(graph)
    return graph.rewrite(lambda node: indexing.lower(node, spreader, graph.names), graph.names)


def expand_products(graph: Graph, *, batch_invariant: bool) -> Graph:
    """A product in a scan's step, or under `batch_invariant` any, becomes a multiply and a sum inside a kernel."""

    def expand(node: Node) -> Node | None:
        in_kernel = node.op is Op.DOT and (batch_invariant or node.holes)
        if in_kernel:
            return build.reduce("sum", build.mul(*node.args, attr="term"), node.over)
        return build.rebuild(node, list(map(_widened, node.args))) if node.op is Op.DOT else None

    return graph.rewrite(expand, graph.names)


def _widened(operand: Node) -> Node:
    """No library reads a float8 operand for us. As a value of its own, a kernel stores it in the compute dtype."""
    source = operand.args[0] if operand.op is Op.LOOKUP else operand
    return build.apply(Op.STOP, operand) if source.op is Op.INPUT and source.attr[1] in dtypes.FLOAT8S else operand


def split_reductions(graph: Graph) -> Graph:
    graph.names.update({value: port.name for port, value in zip(graph.outputs, graph.values) if value.op is Op.REDUCE})
    return graph.rewrite(Spreader(graph).split, graph.names)


def prepare(graph: Graph, *, batch_invariant: bool) -> Graph:
    """All of them, for a graph that the scheduler makes."""
    return split_reductions(expand_products(lower_indexing(find_prefix_sums(graph)), batch_invariant=batch_invariant))
