"""Makes reshapes vanish: an axis that is split, merged or renamed becomes its factors throughout the graph."""

from opgen.ir import build
from opgen.ir.graph import Graph
from opgen.ir.nodes import Axes, Axis, Node, Op
from opgen.passes import tuning


def factor_reshapes(graph: Graph) -> Graph:
    """What is left cannot be factored, and becomes a look-up at a computed index."""
    graph = graph.rewrite(_even_window)
    while mapping := _next_factoring(graph):
        graph = graph.relabel(mapping)
    return graph


def _even_window(node: Node) -> Node | None:
    """A slice that is one of a few equal parts is a split and a pick, and a concat of such parts is a merge."""
    if node.op is not Op.WINDOW or not all(axis.static for axis in node.over + node.into):
        return None
    (x,), (short, long) = node.args, sorted(node.over + node.into, key=lambda axis: axis.length)
    count, number = long.length // short.length, abs(node.attr) // short.length
    if (
        long.length % short.length
        or node.attr % short.length
        or not 1 < count <= tuning.MOST_SLICES
        or short.length == 1
    ):
        return None
    part = Axis(f"{long.name}'part", count)
    if long in node.over:
        return build.gather(build.reshape(x, (long,), (part, short)), (part,), build.const(number, "int64"))
    return build.reshape(build.where(build.equal(build.iota(part), number), x, 0), (part, short), (long,))


def _next_factoring(graph: Graph) -> dict[Axis, Axes] | None:
    nodes = graph.nodes()
    reshapes = dict.fromkeys((node.over, node.into) for node in nodes if node.op is Op.RESHAPE)
    if not reshapes:
        return None
    ports = [frozenset(port.axes) for port in graph.inputs + graph.outputs]
    # Two axes that meet anywhere cannot become one. A requirement meets every port: it decides where their NaNs go.
    meetings = {*ports, *(port | condition.axes for port in ports for condition in graph.requires)}
    whole: set[Axis] = set()  # used in a way that has no meaning for several axes
    for node in nodes:
        meetings.add(node.axes)
        if node.op is not Op.RESHAPE:
            meetings.add(node.axes.union(node.over))
        elif node.over:
            meetings.add(node.args[0].axes.union(node.over))
        if node.op in (Op.WINDOW, Op.SCAN, Op.TOP_K, Op.ARGSORT):
            whole.update(node.into if node.op is Op.TOP_K else node.over + node.into)
    # Renames come last: one could give an axis the name of a factor that a split has yet to put beside it.
    for over, into in sorted(reshapes, key=lambda reshape: len(reshape[0]) == len(reshape[1])):
        options = [option for option in ((into, over), (over, into)) if option[0]]
        for (axis, *others), factors in sorted(options, key=lambda option: "'" not in option[0][0].name):
            possible = not others and factors and axis not in factors and (len(factors) == 1 or axis not in whole)
            sized = len(factors) == 1 or all(factor.static for factor in factors)
            if (
                possible
                and sized
                and not any(axis in meeting and meeting.intersection(factors) for meeting in meetings)
            ):
                return {axis: factors}
    return None
