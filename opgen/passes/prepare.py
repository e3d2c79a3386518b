"""The last passes over a graph. They leave only nodes that a kernel or a library call can compute."""

from opgen.ir import build
from opgen.ir.graph import Graph
from opgen.ir.nodes import Node, Op
from opgen.ir.precision import HALVES
from opgen.passes import methods
from opgen.passes.prefixes import find_prefixes
from opgen.passes.spread import Spreader


def lower_indexing(graph: Graph) -> Graph:
    spreader = Spreader(graph)
    return graph.rewrite(lambda node: methods.lower(node, spreader, graph.names), graph.names)


def expand_products(graph: Graph, *, batch_invariant: bool) -> Graph:
    """A product in a scan's step, or under `batch_invariant` any, becomes a multiply and a sum inside a kernel."""

    def expand(node: Node) -> Node | None:
        if node.op is not Op.DOT:
            return None
        if not (batch_invariant or node.holes):
            alike = len(set(map(build.storage, node.args))) == 1 and node.dtype == "float32"
            return (
                node
                if node.attr or (alike and build.storage(node.args[0]) in HALVES)
                else build.rebuild(node, list(map(_widened, node.args)))
            )
        return expanded(node)

    return graph.rewrite(expand, graph.names)


def expanded(product: Node) -> Node:
    total = build.reduce("sum", build.mul(*product.args, attr="term"), product.over)
    return build.apply(Op.NARROW, total, attr=product.attr.result) if product.attr and product.attr.result else total


def _widened(operand: Node) -> Node:
    """A product that rounds nothing takes the compute dtype. As a value of its own, a kernel stores an operand so."""
    return build.apply(Op.STOP, operand) if build.storage(operand) != operand.dtype else operand


def split_reductions(graph: Graph) -> Graph:
    graph.names.update({value: port.name for port, value in zip(graph.outputs, graph.values) if value.op is Op.REDUCE})
    return graph.rewrite(Spreader(graph).split, graph.names)


def prepare(graph: Graph, *, batch_invariant: bool) -> Graph:
    """All of them, for a graph that the scheduler makes."""
    return split_reductions(expand_products(lower_indexing(find_prefixes(graph)), batch_invariant=batch_invariant))
