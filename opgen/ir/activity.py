"""Which values a gradient passes through."""

from collections.abc import Collection, Iterable

from opgen.ir import dtypes
from opgen.ir.graph import Graph
from opgen.ir.nodes import Node, Op, Scan, walk

_FLAT = frozenset({Op.STOP, Op.SIGN, Op.FLOOR, Op.CEIL, Op.ROUND, Op.FLOORDIV, Op.UNIFORM})


def custom_arguments(node: Node) -> list[tuple[Node, Node]]:
    """Each argument of a CUSTOM node, with its gradient in terms of the node's cotangent hole."""
    count = len(node.args) // 2 - 1
    return list(zip(node.args[2 : 2 + count], node.args[2 + count :]))


def sources(roots: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each node that the roots' gradients reach, the nodes that it passes them to. Carries make cycles."""
    carried: dict[Node, list[Node]] = {}
    edges: dict[Node, list[Node]] = {}
    roots = [root for root in roots if dtypes.is_float(root.dtype)]
    for node in walk(roots):
        if node.op is Op.SCAN:
            scan = Scan.of(node)
            for hole, *values in zip(scan.holes, scan.initial, scan.following):
                carried.setdefault(hole, []).extend(values)

    def passes_to(node: Node) -> list[Node]:
        if node.op in _FLAT or (node.op is Op.REDUCE and node.attr == "peak"):
            operands = []
        elif node.op is Op.CUSTOM:
            operands = [argument for argument, _ in custom_arguments(node)]
        elif node.op is Op.FINAL:
            operands = [Scan.of(node.args[0]).holes[node.attr]]
        else:
            operands = carried.get(node, list(node.args))
        edges[node] = [operand for operand in operands if dtypes.is_float(operand.dtype)]
        return edges[node]

    walk(roots, passes_to)
    return edges


def between(roots: Iterable[Node], leaves: Collection[Node]) -> set[Node]:
    """The nodes on a differentiable path from one of the leaves to one of the roots."""
    edges = sources(roots)
    users: dict[Node, list[Node]] = {node: [] for node in edges}
    for node, operands in edges.items():
        for operand in operands:
            users[operand].append(node)
    return set(walk([leaf for leaf in leaves if leaf in edges], users.__getitem__))


def reached_inputs(graph: Graph, outputs: Collection[int]) -> frozenset[int]:
    """The numbers of the inputs on which one of these outputs depends differentiably."""
    reached = sources(graph.values[number] for number in outputs)
    # Whatever is done to an input of no elements is folded away, so it counts as reached: its gradient costs nothing.
    inputs = ((n, port) for n, port in enumerate(graph.inputs) if port.differentiable)
    return frozenset(n for n, port in inputs if graph.read(port) in reached or (0 in port.shape and outputs))
