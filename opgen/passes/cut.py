"""Save or recompute: a minimum cut, by bytes moved, between a forward's inputs and what its backward needs."""

import dataclasses
from collections.abc import Callable, Container, Sequence

import networkx as nx

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Port, in_tiles, substitute
from opgen.ir.naming import candidates, first_free
from opgen.ir.nodes import GROUPED, SWEEPS, Node, Op, volume, walk
from opgen.passes import tuning
from opgen.passes.arithmetic import fragile
from opgen.passes.order import AxisOrder

_COSTLY = (Op.DOT, Op.TOP_K, Op.ARGSORT, Op.TRACE, Op.FINAL, Op.SCATTER, *SWEEPS, *GROUPED)


def _cost(node: Node) -> int:
    """The bytes that it takes to hand a value to the backward. A dot's result is written whether it is saved or not."""
    if node.op is Op.INPUT:
        return volume(node.axes) * dtypes.itemsize(node.attr[1])
    rows, moves = volume(axis for axis in node.axes if not axis.static), 1 if node.op in (Op.DOT, *GROUPED) else 2
    return volume(node.axes) * dtypes.itemsize(build.storage(node)) * moves + rows * tuning.BUFFER_COST


def choose_saved(
    forward: Graph, backward: Graph, too_large: Callable[[Node], bool] = lambda _: False, kept: Container[Node] = ()
) -> list[Node]:
    """The forward's values to keep. An output is never read back, so that its owner may overwrite it.

    A value that is `too_large` is recomputed whatever that costs, and one that is `kept` never is.
    """
    computed, tiled = set(forward.nodes()), in_tiles(forward.nodes())

    def available(node: Node) -> bool:
        recorded = node.op in (Op.TRACE, Op.FINAL) and node.args[0] in computed
        whole = node.op is not Op.SCAN and node not in tiled and not too_large(node)
        return (recorded or (node in computed and not node.holes)) and whole

    roots = (*backward.values, *backward.requires)
    needed = [node for node in walk(roots, lambda n: () if available(n) else n.args) if available(node)]
    order_matters = fragile(forward.values, maxima=True)

    def costly(node: Node) -> bool:
        if node in kept or not available(node):
            return node in kept
        if node.op is Op.REDUCE:  # the backward may add in another order, which a comparison would notice
            rounds = node.attr in ("sum", "prod") and dtypes.is_float(node.dtype)
            return volume(node.over) > tuning.WIDEST_RECOMPUTED or (rounds and node in order_matters)
        return node.op in _COSTLY

    region = walk(needed, lambda node: () if costly(node) else node.args)
    reduced: set[Node] = set()  # only these are worth a buffer: any other is a few instructions from an input
    for node in region:
        if (node.op is Op.REDUCE and node.attr != "unrolled") or costly(node) or not reduced.isdisjoint(node.args):
            reduced.add(node)
    if not reduced:
        return []
    numbers = {node: number for number, node in enumerate(region)}
    flow = nx.DiGraph()  # node n is an edge from 2n to 2n + 1; an edge with no capacity cannot be cut
    source, sink, scale = -1, -2, 4 * len(region) ** 2
    for node, number in numbers.items():
        # Among equal cuts: an input, and then the latest value.
        capacity = scale * _cost(node) + (0 if node.op is Op.INPUT else 2 * len(region) - number)
        can_cut = node.op is Op.INPUT or (node in reduced and available(node))
        flow.add_edge(2 * number, 2 * number + 1, **{"capacity": capacity} if can_cut else {})
        starts = [source] if node.op is Op.INPUT or costly(node) else [2 * numbers[arg] + 1 for arg in node.args]
        flow.add_edges_from((start, 2 * number) for start in starts)
    flow.add_edges_from((2 * numbers[node] + 1, sink) for node in needed)
    flow.add_node(source)
    _, (before, _) = nx.minimum_cut(flow, source, sink, flow_func=nx.flow.boykov_kolmogorov)
    cut = {node for node, number in numbers.items() if 2 * number in before and 2 * number + 1 not in before}
    read = walk(needed, lambda node: () if node in cut else node.args)
    return [node for node in read if node in cut and node.op is not Op.INPUT]


def hand_over(forward: Graph, backward: Graph, saved: Sequence[Node]) -> tuple[Graph, Graph]:
    """Makes the saved values the forward's last outputs, and the backward's last inputs."""
    order, ports = AxisOrder(forward), []
    taken = {port.name for port in forward.outputs + backward.inputs + backward.outputs}
    for node in saved:
        names = candidates(node, forward.names)
        taken.add(name := first_free((names[0], f"saved_{names[0]}", *names), taken))
        ports.append(Port(name, build.storage(node), tuple((axis,) for axis in order(node.axes))))
    reads = {node: build.stored(port.name, node, port.axes, port.dtype) for node, port in zip(saved, ports)}
    values, requires = (substitute(roots, reads, backward.names) for roots in (backward.values, backward.requires))
    return (
        dataclasses.replace(forward, outputs=(*forward.outputs, *ports), values=(*forward.values, *saved)),
        dataclasses.replace(backward, inputs=(*backward.inputs, *ports), values=values, requires=requires),
    )
