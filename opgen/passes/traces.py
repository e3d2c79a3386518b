"""Chooses what a scan records of its steps. Any other value of a step is computed again from those, for all steps."""

from collections.abc import Callable, Collection, Sequence

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Names, inherit, substitute
from opgen.ir.nodes import POINTWISE, Node, Op, Scan, volume, walk
from opgen.passes import tuning
from opgen.passes.arithmetic import fragile

Records = Callable[[Node], bool]


def outgrows_carries(node: Node, scan: Scan) -> bool:
    """As the pairs of a step of an n-body simulation do."""
    return volume(node.axes) >= tuning.LARGEST_RECORDED * max(volume(hole.axes) for hole in scan.holes)


def _sources(values: Collection[Node], records: Records) -> list[Node]:
    """The recorded values and the operands from outside the scan that some values of a step are computed from."""
    reached = walk(values, lambda node: node.args if node.holes and not records(node) else ())
    return [node for node in reached if records(node) or not node.holes]


def _choose(loop: Node, values: Collection[Node], in_forward: Collection[Node], compared: set[Node]) -> Records | None:
    """None if the `values` are best recorded themselves. The forward goes on to use those that are `in_forward`."""
    scan = Scan.of(loop)
    if any(outgrows_carries(value, scan) for value in values):
        # A sum outside the loop may round differently, so whatever is compared with one is computed there too.
        rounds = any(n.op is Op.REDUCE and n.attr in ("sum", "prod") for n in compared.intersection(scan.step(values)))
        given = () if rounds else [value for value in in_forward if not outgrows_carries(value, scan)]
        return lambda node: node.op in (Op.HOLE, Op.DOT) or node in given

    def records(node: Node) -> bool:
        return bool(node.holes) and (node.op not in POINTWISE or node in in_forward)

    def moved(nodes: Collection[Node]) -> int:
        """An input is read. Anything else is written first."""
        timed = (node for node in nodes if scan.time in node.axes and node not in in_forward)
        return sum(volume(n.axes) * dtypes.itemsize(build.storage(n)) * (1 if n.op is Op.INPUT else 2) for n in timed)

    return records if 5 * moved(_sources(values, records)) <= 4 * moved(values) else None


def recompute_steps(graphs: Sequence[Graph], names: Names) -> list[Graph]:
    forward, every = set(graphs[0].nodes()), walk(root for graph in graphs for root in (*graph.values, *graph.requires))
    used = {arg for node in forward for arg in node.args}.union(graphs[0].requires)
    needed = used.union(*(graph.nodes() for graph in graphs[1:]))  # the others are only outputs
    traces: dict[Node, list[Node]] = {}
    for node in (node for node in every if node.op is Op.TRACE and node in needed):
        traces.setdefault(node.args[0], []).append(node)
    compared = fragile(every, maxima=True) if traces else set()
    chosen: dict[Node, Records | None] = {}
    for loop, found in traces.items():
        values = [trace.args[1] for trace in found]
        if loop in forward or any(outgrows_carries(value, Scan.of(loop)) for value in values):
            chosen[loop] = _choose(loop, values, [trace.args[1] for trace in found if trace in used], compared)
    done: dict[Node, Node] = {}
    outputs: dict[Node, Node] = {}  # which the loop still writes itself
    for node in every:
        done[node] = build.rebuild(node, [done[arg] for arg in node.args])
        if node.op is Op.TRACE and (records := chosen.get(node.args[0])) and not records(node.args[1]):
            outputs |= {} if node in used else {node: done[node]}
            done[node] = _recomputed(done[node], [done[each] for each in _sources(node.args[1:], records)], names)
        inherit(names, node, done[node])
    return [graphs[0].mapped(done | outputs, names), *(graph.mapped(done, names) for graph in graphs[1:])]


def _recomputed(trace: Node, sources: Collection[Node], names: Names) -> Node:
    loop, value = trace.args
    known = {source: build.trace(loop, source) if source.holes else source for source in sources}
    active = build.TRUE if loop.args[0] is build.size(loop.over) else build.active(loop)
    return build.where(active, substitute([value], known, names)[0], 0)
