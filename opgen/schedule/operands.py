"""Copies the operands that a kernel could not read well where they lie.

Tensor cores need rows of half-precision elements. A long filter's taps should each have their channels together.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from opgen.ir import build
from opgen.ir.graph import Graph, inherit
from opgen.ir.nodes import Axes, Axis, Node, Op, volume
from opgen.passes import tuning
from opgen.passes.indexing import index
from opgen.passes.order import AxisOrder
from opgen.schedule.memory import Access, Memory


def access_of(operand: Node, memory: Memory) -> Access:
    """`memory` holds the operand, or the array that it looks up."""
    return Access.at(memory, dict(zip(operand.over, operand.args[1:])) if operand.op is Op.LOOKUP else {})


def run_of(access: Access, axes: Axes) -> int | None:
    """The place of the last of some axes among an access's indices, if one stride steps through all of them."""
    memory, found = access.memory, [access.along(place) for place in range(len(access.indices))]
    last = next((place for place, along in enumerate(found) if along and along[0] == axes[-1]), -1)
    if last + 1 < len(axes) or len(axes) == 1:
        return last if len(axes) == 1 and last >= 0 else None
    places, dims = range(last + 1 - len(axes), last + 1), [n for n, dim in enumerate(memory.dims) for _ in dim]
    whole = (
        access.indices[p] is build.iota(axis) and memory.axes[p].size == axis.size for p, axis in zip(places, axes)
    )
    return last if all(whole) and (dims[places[0]] == dims[last] or not memory.strided) else None


def in_rows(access: Access, steps: Sequence[Axes], row: Axes) -> bool:
    """Whether the axes `row` lie together in aligned vectors, and each of `steps` has a stride."""
    last = len(access.indices) - 1
    if run_of(access, row) != last or any(run_of(access, axes) is None for axes in steps):
        return False
    (_, start), stored = access.along(last) or (None, None), access.memory.axes[last]
    return len(row) > 1 or bool(
        start and start.op is Op.CONST and stored.static and (start.attr | stored.length) % 8 == 0
    )


def _long_filters(graph: Graph, inputs: Mapping[str, Memory]) -> set[Node]:
    """The matrices whose columns are picked one by one, and whose rows lie along the largest input's last axis."""
    picks = Counter[Node]()
    for node in graph.nodes():
        if node.op is Op.LOOKUP and node.args[0].op is Op.INPUT and node.args[1].op is Op.CONST and not node.holes:
            largest = max((memory.axes for memory in inputs.values()), key=volume)
            picks[node.args[0]] += inputs[node.args[0].attr[0]].axes == (largest[-1], *node.over) != largest
    return {weights for weights, count in picks.items() if count > tuning.WIDEST_VECTOR}


def copy_operands(graph: Graph, inputs: Mapping[str, Memory], order: AxisOrder) -> tuple[Graph, dict[Node, Axes]]:
    """Also gives each operand that a kernel must store first, with the order of its axes."""
    layouts: dict[Node, Axes] = {}

    def lies(operand: Node, dtype: str, steps: Sequence[Axes], row: Axes) -> bool:
        source = operand.args[0] if operand.op is Op.LOOKUP else operand
        memory = inputs[source.attr[0]] if source.op is Op.INPUT else None
        return memory is not None and memory.dtype == dtype and in_rows(access_of(operand, memory), steps, row)

    def stored(operand: Node, dtype: str, steps: Sequence[Axes], row: Axes) -> Node:
        if lies(operand, dtype, steps, row):
            return operand
        inner = (*(axis for axes in steps for axis in axes), *row)
        layout, copy = (*order(operand.axes.difference(inner)), *inner), operand
        while not (copy.op is Op.NARROW and copy.attr == dtype) or layouts.setdefault(copy, layout) != layout:
            copy = build.apply(Op.NARROW, copy, attr=dtype)
        inherit(graph.names, operand, copy)
        return copy

    def tiled(operand: Node, node: Node, row: Axes) -> Node:
        if operand.op is Op.LOOKUP and operand.args[1].attr == "window":  # many windows share the source's copy
            source = stored(operand.args[0], node.attr.dtype, [operand.over], row)
            pick = index if source.op is Op.LOOKUP else build.lookup
            return pick(source, {operand.over[0]: operand.args[1]})
        steps: list[tuple[Axis]] = [(axis,) for axis in node.attr.axes if axis in operand.axes]
        return stored(operand, node.attr.dtype, steps, row)

    def entries(operand: Node, node: Node, row: Axes) -> Node:
        half = node.attr.precision.operands
        return stored(plain(operand, half), half, [], row)

    def plain(operand: Node, half: str) -> Node:
        """A grouped product computes no indices of its own."""
        indices = operand.args[1:] if operand.op is Op.LOOKUP else ()
        direct = all(build.direct_axis(index) or index.op is Op.CONST for index in indices)
        return operand if direct else build.apply(Op.NARROW, operand, attr=half)

    def matrices(stack: Node, node: Node) -> Node:
        half, groups, sides = node.attr.precision.operands, node.attr.groups, (node.attr.rows, node.attr.columns)
        stack = plain(stack, half)
        if any(lies(stack, half, [groups, outer], inner) for outer, inner in (sides, sides[::-1])):
            return stack
        outer, inner = sides if order(stack.axes)[-1] in sides[1] else sides[::-1]
        return stored(stack, half, [groups, outer], inner)

    def by_tap(weights: Node) -> Node:
        copy = build.apply(Op.STOP, weights)
        layouts[copy] = inputs[weights.attr[0]].axes[::-1]
        graph.names.setdefault(copy, f"{weights.attr[0]}_transposed")
        return copy

    filters = _long_filters(graph, inputs)

    def rule(node: Node) -> Node | None:
        args = list(node.args)
        match node.op:
            case Op.LOOKUP if args[0] in filters:
                args[0] = by_tap(args[0])
            case Op.PAIR_DOT:
                args = [tiled(arg, node, node.over) for arg in args]
            case Op.PAIR_PRODUCT:
                args[2] = tiled(args[2], node, node.into)
            case Op.GROUPED_DOT:
                args[:2] = entries(args[0], node, node.attr.rows), matrices(args[1], node)
            case Op.GROUPED_OUTER:
                args[:2] = entries(args[0], node, node.attr.rows), entries(args[1], node, node.attr.columns)
        return build.rebuild(node, args)

    return graph.rewrite(rule, graph.names), layouts
