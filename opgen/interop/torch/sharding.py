"""Rewrites a function to run on one shard of each array, as stages with sums over the shards between them.

Shards of an axis are independent unless the graph consumes that axis. Where it only sums along it, a stage gives each
shard's part of the sums, and the next stage reads their totals as inputs. That makes a mean a mean over all shards.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opgen.ir import build
from opgen.ir.graph import Graph, Port, substitute, verify
from opgen.ir.nodes import Axis, Node, Op, ordered, walk
from opgen.language.trace import DRAW_OFFSET
from opgen.runtime.function import Function

_CARRIERS = (Op.INPUT, Op.HOLE, Op.TRACE, Op.FINAL, Op.IOTA)  # these name an axis, and keep its elements apart


class Cut(NamedTuple):
    """A cut across one of the array dimensions that a port's axis joins. Of several in an axis, inner ones come first.

    Its scalars count elements of the axis. `start` is where this shard begins, and `local` and `whole` are what the
    dimension spans in the shard and in the array. `size` is the size of the whole axis.
    """

    axis: Axis
    outermost: bool


def scalar_name(number: int, part: str) -> str:
    return f"shard{number}.{part}"


class Stage(NamedTuple):
    """Its inputs are the op's, then the totals of the earlier stages."""

    function: Function
    axes: frozenset[Axis]  # the cut axes along which its results differ, or are partial
    reads: frozenset[int]  # the inputs that its values depend on
    outputs: tuple[int, ...]  # which of the op's outputs it gives; none if it gives partial sums


def _sums(node: Node, axes: Iterable[Axis]) -> bool:
    adds = node.op is Op.DOT or (node.op in (Op.REDUCE, Op.SCATTER) and node.attr == "sum")
    return adds and not node.holes and not set(node.over).isdisjoint(axes)


@functools.cache
def can_cut(function: Function, axis: Axis) -> bool:
    nodes = function.graph.nodes()
    twins = (other for port in function.inputs + function.outputs for other in port.axes if other.size == axis.size)
    if axis.static or any(other != axis for other in twins):
        return False
    custom = any(node.op is Op.CUSTOM for node in nodes)  # a gradient of the spec's own cannot be cut at a sum
    return all(
        (axis not in node.over or node.op is Op.SIZE or (_sums(node, [axis]) and not custom))
        and (axis not in node.into or node.op in _CARRIERS)
        for node in nodes
    )


def _offset_suffices(graph: Graph, cuts: Sequence[Cut]) -> bool:
    """Whether only draws ask for positions along the cut axes, and `DRAW_OFFSET` puts those right."""
    lead = graph.inputs[0].axes[:1]
    if [(cut.axis,) for cut in cuts] != [lead] or not cuts[0].outermost:
        return False
    beside_draws = walk((*graph.values, *graph.requires), lambda node: () if node.op is Op.UNIFORM else node.args)
    iotas = [node for node in graph.nodes() if node.op is Op.IOTA and lead[0] in node.into]
    return all(node.into[:1] == lead and node not in beside_draws for node in iotas)


def _as_in_the_whole(graph: Graph, cuts: Sequence[Cut]) -> Graph:
    """Makes sizes and positions those of the whole arrays."""

    def scalar(number: int, part: str) -> Node:
        return build.scalar(scalar_name(number, part), "int64")

    sizes = {cut.axis: scalar(number, "size") for number, cut in enumerate(cuts)}
    offset = build.scalar(DRAW_OFFSET, "int64")
    shifted = offset in graph.scalars and _offset_suffices(graph, cuts)

    def size(axis: Axis) -> Node:
        return sizes.get(axis) or build.size((axis,))

    def position(axis: Axis) -> Node:
        index = build.iota(axis)
        for number, cut in enumerate(cuts):
            if cut.axis == axis and not cut.outermost:
                outer, inner = (build.apply(op, index, scalar(number, "local")) for op in (Op.FLOORDIV, Op.MOD))
                index = build.add(build.mul(outer, scalar(number, "whole")), inner)
            index = build.add(index, scalar(number, "start")) if cut.axis == axis else index
        return index

    def whole(node: Node) -> Node | None:
        if node.op is Op.SIZE and sizes.keys() & node.over:
            return functools.reduce(build.mul, map(size, node.over))
        if node.op is Op.IOTA and sizes.keys() & node.into and not shifted:
            first = position(node.into[0])
            return functools.reduce(lambda i, a: build.add(build.mul(i, size(a)), position(a)), node.into[1:], first)
        return build.const(0, "int64") if node is offset and not shifted else None

    graph = graph.rewrite(whole)
    scalars = dict.fromkeys((*graph.scalars, *(node for node in graph.nodes() if node.op is Op.SCALAR)))
    return dataclasses.replace(graph, scalars=tuple(scalars))


def _stage(
    graph: Graph, original: Function, axes: frozenset[Axis], cut: frozenset[Axis], results: Mapping[Port, Node]
) -> tuple[Function, frozenset[int]]:
    """A requirement along an axis that the results lack has already made the sums over that axis NaN."""
    kept = [
        (condition, reason)
        for condition, reason in zip(graph.requires, original.reasons)
        if condition.axes & cut <= axes and not any(_sums(node, cut) for node in walk([condition]))
    ]
    requires, values = tuple(condition for condition, _ in kept), tuple(results.values())
    part = verify(dataclasses.replace(graph, outputs=tuple(results), values=values, requires=requires))
    used = set(walk(values))
    reads = frozenset(number for number, port in enumerate(part.inputs) if part.read(port) in used)
    same = part.digest() == original.graph.digest()
    return original if same else Function(part, [reason for _, reason in kept]), reads


@functools.cache
def stages(function: Function, cuts: tuple[Cut, ...]) -> tuple[Stage, ...]:
    """The results of one stage vary along the same cut axes, so an input's gradient from it is partial or not."""
    graph, cut = _as_in_the_whole(function.graph, cuts), frozenset(cut.axis for cut in cuts)
    found: list[Stage] = []
    while pending := [node for node in graph.nodes() if _sums(node, cut)]:
        ready = [node for node in pending if not any(_sums(inner, cut) for inner in walk(node.args))]
        kind = (ready[0].axes & cut, cut.intersection(ready[0].over))
        alike = [node for node in ready if (node.axes & cut, cut.intersection(node.over)) == kind]
        sums = {
            Port(f"shards.total{len(graph.inputs) + n}", node.dtype, tuple((a,) for a in ordered(node.axes))): node
            for n, node in enumerate(alike)
        }
        part, reads = _stage(graph, function, kind[0] | kind[1], cut, sums)
        found.append(Stage(part, kind[0] | kind[1], reads, ()))
        totals = {node: graph.read(port) for port, node in sums.items()}
        values, requires = (substitute(roots, totals) for roots in (graph.values, graph.requires))
        graph = dataclasses.replace(graph, inputs=(*graph.inputs, *sums), values=values, requires=requires)
    for axes in dict.fromkeys(cut.intersection(port.axes) for port in graph.outputs):
        numbers = tuple(n for n, port in enumerate(graph.outputs) if cut.intersection(port.axes) == axes)
        part, reads = _stage(graph, function, axes, cut, {graph.outputs[n]: graph.values[n] for n in numbers})
        found.append(Stage(part, axes, reads, numbers))
    return tuple(found)
