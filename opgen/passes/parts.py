"""Takes a concatenation of a product's results apart again, so that each part can be fused with its product.

A reduction along the joined axis becomes one over each part, and a slice that is one part becomes that part.
"""

import functools

from opgen.ir import build
from opgen.ir.graph import Graph, Names, inherit
from opgen.ir.nodes import POINTWISE, Axis, Node, Op
from opgen.passes import terms

_MERGES = {"sum": Op.ADD, "peak": Op.MAXIMUM}  # the ties of any other extreme share its gradient across the parts


def split_concatenations(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if node.op not in (Op.REDUCE, Op.WINDOW) or len(node.over) != 1 or node.holes:
            return None
        x, (joined,) = node.args[0], node.over
        parts = _parts(x, joined)
        if node.op is Op.WINDOW:
            whole = parts.get(node.attr)
            return _within(x, joined, *node.into, node.attr, graph.names) if whole and (whole,) == node.into else None
        if not parts or node.attr not in _MERGES:
            return None
        each = (build.reduce(node.attr, _within(x, joined, p, at, graph.names), [p]) for at, p in parts.items())
        return functools.reduce(functools.partial(build.apply, _MERGES[node.attr]), each)

    return graph.rewrite(rule, graph.names)


def _parts(x: Node, joined: Axis) -> dict[int, Axis]:
    """By where each starts, if x is pointwise work on parts that fill the axis, and one of them is a product's."""
    sources = [node for node in terms.region(x, [joined]) if joined in node.axes and node.op not in POINTWISE]
    windows = [node for node in sources if node.op is Op.WINDOW and node.into == (joined,)]
    products = (node for window in windows for node in terms.region(window.args[0], window.over) if node.op is Op.DOT)
    if not joined.static or not any(products) or not set(sources) <= {*windows, build.iota(joined)}:
        return {}
    parts, end = {}, 0
    for window in sorted(windows, key=lambda window: -window.attr):
        (axis,), start = window.over, -window.attr
        if start < 0 or start < end or axis in x.axes or not axis.static:
            return {}
        if start > end:  # a part that is constant along its axis leaves no window
            parts[end] = Axis(f"{joined.name}'part", start - end)
        parts[start], end = axis, start + axis.length
    if end < joined.length:
        parts[end] = Axis(f"{joined.name}'part", joined.length - end)
    return parts if end <= joined.length else {}


def _within(x: Node, joined: Axis, part: Axis, start: int, names: Names) -> Node:
    """x along one of its parts."""
    done: dict[Node, Node] = {}
    for node in terms.region(x, [joined]):
        if joined not in node.axes:
            done[node] = node
        elif node.op is Op.IOTA:
            done[node] = build.add(build.iota(part), start)
        elif node.op is Op.WINDOW:
            done[node] = build.window(node.args[0], node.over[0], part, node.attr + start)
        else:
            done[node] = build.rebuild(node, [done[arg] for arg in node.args])
            inherit(names, node, done[node])
    return done[x]
