"""Finds the intermediates that may exceed the workspace, the axes to chunk them along, and what then to save."""

import dataclasses
from collections.abc import Mapping, Sequence

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph
from opgen.ir.nodes import Axis, Node, Op, Scan, ordered, volume, walk
from opgen.ir.plan import Count
from opgen.options import Options
from opgen.passes import cut, scalars, tuning
from opgen.passes.order import AxisOrder
from opgen.passes.pairs import Sizes
from opgen.passes.stages import Chunking, Levels

_MOVES = (Op.GATHER, Op.WINDOW, Op.RESHAPE)


def large_values(graphs: Sequence[Graph]) -> list[Node]:
    """What would lie in memory and has the shape of no input or output: the largest first."""
    sizes, nodes = Sizes(graphs[-1]), walk(root for graph in graphs for root in (*graph.values, *graph.requires))
    scans = [Scan.of(node) for node in nodes if node.op is Op.SCAN]
    times = {scan.time for scan in scans}
    carries = [hole.axes for scan in scans for hole in scan.holes if sizes.unlike_any_port(hole.axes)]
    found = [node for node in nodes if node.op is Op.TRACE and any(axes <= node.axes for axes in carries)]
    scanned = {node.axes for node in walk((node for node in nodes if node.op in (Op.SCAN, Op.TRACE)), _unreduced)}

    def feeds_no_scan(value: Node) -> bool:
        return times.isdisjoint(value.axes) or not any(value.axes <= axes for axes in scanned)

    for node in (node for node in nodes if not node.holes):
        products = [node, *node.args] if node.op is Op.DOT else []
        found += [value for value in products if sizes.unlike_any_port(value.axes) and feeds_no_scan(value)]
        if node.op is Op.REDUCE and node.attr != "unrolled" and feeds_no_scan(node):
            found += [node] * sizes.outgrows_ports(node.axes)
    shapes = {node.axes for node in found if node.op is not Op.TRACE}
    for node in (node for node in nodes if node.op in _MOVES and not node.holes):
        source = node.args[0].axes
        stays_large = any(axes <= source for axes in shapes) and 4 * volume(node.axes) > volume(source)
        if stays_large and sizes.unlike_any_port(node.axes) and feeds_no_scan(node):
            found.append(node)
            shapes.add(node.axes)
    return sorted(dict.fromkeys(found), key=lambda node: -volume(node.axes))


def _unreduced(node: Node) -> tuple[Node, ...]:
    """The operands that a scan which reads this node needs whole."""
    return () if node.op in (Op.DOT, Op.REDUCE, Op.GATHER) and not node.holes else node.args


def choose(graphs: Sequence[Graph], order: AxisOrder) -> tuple[Chunking, tuple[Count, ...]] | None:
    """The chunking that takes the fewest loops, and `Chunked.units`. None if nothing is large, or no axis will do."""
    values = large_values(graphs)
    if not values:
        return None
    if values[0].op is not Op.TRACE:
        return _choose(graphs, order, values, [value for value in values if value.op is not Op.TRACE], serial=False)
    # Where something looks along a scan's time, as a shift does, the chunks are of whole sequences.
    return _choose(graphs, order, values, values, serial=True) or _choose(graphs, order, values, values, serial=False)


def _choose(
    graphs: Sequence[Graph], order: AxisOrder, values: list[Node], wanted: list[Node], *, serial: bool
) -> tuple[Chunking, tuple[Count, ...]] | None:
    ports = [port for graph in graphs for port in graph.inputs + graph.outputs]
    factors = {axis for port in ports for dim in port.dims if len(dim) > 1 for axis in dim}

    def chunking(axes: Sequence[Axis]) -> Chunking:
        large = (value.axes for value in wanted if value.axes >= set(axes))
        return Chunking(order(axes), tuple(dict.fromkeys(large)), serial)

    def loops(axes: Sequence[Axis]) -> float:
        levels = [Levels((*graph.values, *graph.requires), chunking(axes)) for graph in graphs]
        return sum(each.count for each in levels) if all(each.possible for each in levels) else float("inf")

    options = values[0].args[0].over if serial else order(values[0].axes)
    costs = {axis: loops([axis]) for axis in options if axis not in factors and axis.size != 1}
    rivals = [value for value in values if value.axes != values[0].axes and _rivals(value.axes, values[0].axes)]

    def rank(axis: Axis) -> tuple[float, ...]:
        """A run-time axis wins a tie: it is most often the rows, and its kernels are as they are without chunks."""
        return any(axis not in value.axes for value in rivals), costs[axis], axis.static, -volume([axis])

    ranked = sorted((axis for axis in costs if costs[axis] < float("inf")), key=rank)
    chosen = ranked[:1]
    for axis in ranked[1:]:
        row = 4 * volume(values[0].axes - set(chosen), run_time=1)
        same_values = chunking([*chosen, axis]).large == chunking(chosen).large
        most = costs[axis] if row > Options.workspace else costs[chosen[0]]  # memory comes before recomputation
        if (row > tuning.WIDEST_UNCUT or not axis.static) and same_values and loops([*chosen, axis]) <= most:
            chosen.append(axis)
    if not chosen:
        return None
    best = chunking(chosen)
    units = (
        Count(
            (
                (dtypes.itemsize(build.storage(value)), 1),
                *((axis.size, 1) for axis in ordered(value.axes - set(chosen))),
            )
        )
        for value in values
        if value.axes in best.large
    )
    return best, tuple(dict.fromkeys(units))


def _rivals(axes: frozenset[Axis], largest: frozenset[Axis]) -> bool:
    """Whether a value may be about as large as the largest, as a slice of that is. Run-time sizes are unknown."""
    own, others = (volume(axis for axis in each if axis.static) for each in (axes, largest))
    return len(axes) == len(largest) and 4 * own > others


def divide(graphs: Mapping[str, Graph], chunking: Chunking) -> tuple[dict[str, Graph], int]:
    """The chunked graphs by role, and how many values the forward saves. No large value is among those."""
    forward, backward = graphs["forward"], graphs.get("backward")
    if backward is None:
        return {"forward": forward}, 0
    fullest = graphs.get("fullest backward", backward)
    exits = Levels((*forward.values, *forward.requires), chunking).exits
    saved = cut.choose_saved(forward, fullest, chunking.is_large, exits)
    divided = cut.hand_over(forward, backward, saved)
    if fullest is backward and (early := _gradients_in_the_forward(forward, backward, chunking)):
        sooner, more = early
        if _loops(sooner, chunking) < _loops(divided, chunking):
            return {"forward": sooner[0], "backward": sooner[1], "plain": forward}, more
    return {"forward": divided[0], "backward": divided[1]}, len(saved)


def _loops(graphs: Sequence[Graph], chunking: Chunking) -> int:
    return sum(Levels(graph.values, chunking).count for graph in graphs)


def _gradients_in_the_forward(
    forward: Graph, backward: Graph, chunking: Chunking
) -> tuple[tuple[Graph, Graph], int] | None:
    """A cotangent that is one number only scales the gradients, so the forward can compute them at once."""
    cotangents = backward.inputs[len(forward.inputs) :]
    if chunking.serial or any(port.dims for port in cotangents):
        return None
    names, given = backward.names, {backward.read(port) for port in cotangents}

    def scale_afterwards(node: Node) -> Node | None:
        linear = node.op in (Op.DOT, Op.SCATTER) or (node.op is Op.REDUCE and node.attr in ("sum", "unrolled"))
        if not linear or (node.op is Op.DOT and node.attr):  # a half-precision product has shed its factors already
            return None
        for place, arg in enumerate(node.args[: 1 + (node.op is Op.DOT)]):
            scaled = chunking.is_large(arg) and not given.isdisjoint(walk([arg]))
            if scaled and (split := scalars.split_scalar(arg, names)):
                return scalars.times(
                    build.rebuild(node, [*node.args[:place], split[1], *node.args[place + 1 :]]), split[:1]
                )
        return None

    backward = backward.rewrite(scale_afterwards, names)
    exits = Levels((*backward.values, *backward.requires), chunking).exits
    if not given.isdisjoint(walk(exits)):
        return None
    extended = dataclasses.replace(forward, requires=(*forward.requires, *(n for n in backward.nodes() if n in exits)))
    saved = cut.choose_saved(extended, backward, chunking.is_large, exits)
    return cut.hand_over(dataclasses.replace(forward, names=names), backward, saved), len(saved)
