"""Reads a value at computed indices, with the look-up pushed down to memory where it can be."""

import functools
from collections.abc import Mapping

from opgen.ir import build
from opgen.ir.nodes import GROUPED, POINTWISE, Axes, Axis, Node, Op, fresh, volume, walk
from opgen.passes import tuning

_IN_MEMORY = (Op.INPUT, Op.DOT, Op.SORT, Op.RUN, Op.SEGMENT_SUM, Op.IOTA, *GROUPED)
COMBINES = {"sum": Op.ADD, "unrolled": Op.ADD, "max": Op.MAXIMUM, "peak": Op.MAXIMUM, "min": Op.MINIMUM}


def _is_cheap(node: Node) -> bool:
    """A stencil is pointwise too, but one of another would multiply their terms."""
    return node.op in POINTWISE and not (node.op is Op.STOP and node.attr == "stencil")


def index(x: Node, indices: Mapping[Axis, Node], *, always_push: bool = False) -> Node:
    """`x` at `indices`, which are in range. Pointwise work on loads is done at those places alone."""

    def varies(node: Node) -> bool:
        return not node.axes.isdisjoint(indices)

    def operands(node: Node) -> tuple[Node, ...]:
        return () if not varies(node) else node.args[1:] if node.op is Op.LOOKUP else node.args * _is_cheap(node)

    if x.holes:
        return _rename_dot(x, indices) or build.lookup(x, indices)
    region = walk([x], operands)
    sources = [n.args[0] if n.op is Op.LOOKUP else n for n in region if varies(n) and not _is_cheap(n)]
    # A computed source is then stored instead of x. That pays where x is much larger, as an outer product is.
    names_registers = all(a.static and a.length <= tuning.SHORT_AXIS and i.op is Op.CONST for a, i in indices.items())
    if (
        x.op in POINTWISE
        and not always_push
        and (
            len(region) > tuning.LARGEST_PUSHED
            or any(source.op not in _IN_MEMORY and 4 * volume(source.axes) > volume(x.axes) for source in sources)
            or (names_registers and x.op is not Op.WHERE and any(source.op is not Op.IOTA for source in sources))
        )
    ):
        return build.lookup(x, indices)
    done: dict[Node, Node] = {}
    for node in region:
        if not varies(node):
            done[node] = node
        elif _is_cheap(node):
            done[node] = build.rebuild(node, [done[arg] for arg in node.args])
        elif node.op is Op.LOOKUP:
            done[node] = build.lookup(
                node.args[0], {**indices, **{a: done[i] for a, i in zip(node.over, node.args[1:])}}
            )
        elif node.op is Op.IOTA:
            done[node] = build.flatten({axis: indices.get(axis) or build.iota(axis) for axis in node.into})
        else:
            done[node] = build.lookup(node, indices)
    return done[x]


def _rename_dot(x: Node, indices: Mapping[Axis, Node]) -> Node | None:
    """Renames a step's dot through its operands, so that its result lies on the threads that use it."""
    targets = [build.direct_axis(position) for position in indices.values()]
    if x.op is not Op.DOT or None in targets:
        return None
    taken = x.axes.union(x.over, filter(None, targets))
    twins = {axis: fresh(axis, taken) for axis in x.over if axis in targets}
    moved = {**indices, **{axis: build.iota(twin) for axis, twin in twins.items()}}
    left, right = (index(arg, moved) for arg in x.args)
    return build.dot(left, right, [twins.get(axis, axis) for axis in x.over], x.attr)


def term_by_term(kind: str, x: Node, over: Axes) -> Node:
    picks = (build.unflatten(build.const(number, "int64"), over) for number in range(volume(over)))
    terms = (index(x, pick, always_push=True) for pick in picks)
    return functools.reduce(functools.partial(build.apply, COMBINES[kind]), terms)
