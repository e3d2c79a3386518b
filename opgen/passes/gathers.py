"""Joins gathers along different axes into one, where the value between them would be far larger than either end.

The gradient is then one scatter to all of those axes, as for a sample from an image or a convolution's window.
"""

from opgen.ir import build
from opgen.ir.graph import Graph, inherit
from opgen.ir.nodes import POINTWISE, Node, Op, walk
from opgen.passes import windows


def join_gathers(graph: Graph) -> Graph:
    names = dict(graph.names)

    def rewrite(outer: Node) -> Node | None:
        if outer.op is not Op.GATHER or outer.holes:
            return None
        (x, ids), over = outer.args, outer.over
        region = walk([x], lambda node: node.args if node.op in POINTWISE and not node.axes.isdisjoint(over) else ())
        if not any(_joins(node, outer) for node in region):
            return None
        done: dict[Node, Node] = {}
        for node in region:
            if node.op in POINTWISE and not node.axes.isdisjoint(over):
                done[node] = build.rebuild(node, [done[arg] for arg in node.args])
                inherit(names, node, done[node])
            elif _joins(node, outer):
                both = build.unflatten(node.args[1], node.over) | build.unflatten(ids, over)
                done[node] = build.gather(node.args[0], tuple(both), build.flatten(both))
            else:
                done[node] = build.gather(node, over, ids)
        return done[x]

    return graph.rewrite(rewrite, names)


def _joins(inner: Node, outer: Node) -> bool:
    if inner.op is not Op.GATHER:
        return False
    (source, first), second = inner.args, outer.args[1]
    if not source.axes.difference(inner.over).issuperset(outer.over) or not first.axes.isdisjoint(outer.over):
        return False
    return bool((first.axes & second.axes) - source.axes) or (windows.slides(inner) and windows.slides(outer))
