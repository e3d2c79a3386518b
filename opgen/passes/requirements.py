"""Makes each float output NaN where a `require` fails, at the place in the graph where that costs least."""

import dataclasses
import math
from collections.abc import Sequence

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, count_uses, inherit, substitute
from opgen.ir.nodes import Axis, Node, Op, volume, walk

_KEEP_NAN = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG)
_DEEPEST = 4


def apply_requirements(graph: Graph, saved: int = 0) -> Graph:
    """The last `saved` outputs are left as they are, since the backward checks for itself."""
    ports = graph.outputs[: len(graph.outputs) - saved]
    pending = {
        n: list(graph.requires) for n, port in enumerate(ports) if dtypes.holds_floats(port.dtype) and graph.requires
    }
    values = list(graph.values)
    for condition in graph.requires:
        _into_terms(graph, condition, values, pending)
    uses = count_uses(values)
    for number, conditions in pending.items():
        value, axes = values[number], ports[number].axes
        valid = build.all_of(build.reduce("all", ok, ok.axes.difference(axes)) for ok in conditions)
        way = _way_to_narrowest(value, uses, 0)
        narrower = volume(way[-1].axes | valid.axes) < volume(value.axes)
        values[number] = _with_nan(way if narrower else [value], valid, graph.names)
    return dataclasses.replace(graph, values=tuple(values), requires=())


def _into_terms(graph: Graph, condition: Node, values: list[Node], pending: dict[int, list[Node]]) -> None:
    """Checking every row for an output that sums over rows would take launches of its own.

    So a failing row's terms become NaN instead. Other outputs read the same terms, if they keep each row apart.
    """
    rows = frozenset(axis for axis in condition.axes if not axis.static)
    alike = [number for number in pending if condition.axes.intersection(graph.outputs[number].axes) <= rows]
    summing = [number for number in alike if rows and rows.isdisjoint(graph.outputs[number].axes)]
    terms = {way[-1] for number in summing if (way := _way_to_terms(values[number], rows, 0))}
    valid = build.reduce("all", condition, condition.axes - rows)
    poisoned = {term: _with_nan([term], valid, graph.names) for term in terms}
    graph.names.update({new: graph.names[old] for old, new in poisoned.items() if old in graph.names})
    for number in alike if terms else ():
        mixes = any(rows.intersection(node.over) for node in walk([values[number]]) if node.op is not Op.SIZE)
        if number in summing or not mixes:
            if _reaches(values[number], terms, 0):
                pending[number].remove(condition)
            (values[number],) = substitute([values[number]], poisoned, graph.names)


def _keeps_nan(node: Node) -> bool:
    return node.op in (*_KEEP_NAN, Op.DOT) or (node.op is Op.REDUCE and node.attr == "sum")


def _way_to_terms(node: Node, rows: frozenset[Axis], depth: int) -> list[Node] | None:
    """The way down, through sums and products, to a computed operand that has the rows."""
    if rows <= node.axes:
        return [node]
    if depth == _DEEPEST or not _keeps_nan(node):
        return None
    ways = filter(None, (_way_to_terms(arg, rows, depth + 1) for arg in node.args))
    way = min(ways, key=lambda way: way[-1].op is Op.INPUT, default=None)
    return way and [node, *way]


def _reaches(node: Node, terms: set[Node], depth: int) -> bool:
    below = depth < _DEEPEST and _keeps_nan(node)
    return node in terms or (below and any(_reaches(arg, terms, depth + 1) for arg in node.args))


def _way_to_narrowest(node: Node, uses: dict[Node, int], depth: int) -> list[Node]:
    """The way down to the narrowest operand whose NaN is sure to reach `node`, so that a row selects NaN once."""
    if node.op not in _KEEP_NAN or uses[node] > 1 or depth == _DEEPEST:
        return [node]
    below = min((_way_to_narrowest(arg, uses, depth + 1) for arg in node.args), key=lambda way: volume(way[-1].axes))
    return [node, *below] if volume(below[-1].axes) < volume(node.axes) else [node]


def _with_nan(way: Sequence[Node], valid: Node, names: dict[Node, str]) -> Node:
    """The first node of the way, if its last is NaN where it is not `valid`."""
    if valid is build.TRUE:
        return way[0]
    names.setdefault(valid, "valid")
    old = way[-1]
    new = build.where(valid, old, math.nan)
    for node in reversed(way[:-1]):
        old, new = node, build.rebuild(node, [new if arg is old else arg for arg in node.args])
        inherit(names, old, new)
    return new
