"""Random but valid arrays for an op's ports: what `og.check` and `profile` run it on."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opgen import random
from opgen.inspection.signatures import Bound
from opgen.interop.numpy import ADAPTER
from opgen.ir import dtypes, keys
from opgen.ir.graph import Graph, Port
from opgen.ir.nodes import COMPARISONS, Axes, Node, Op, walk
from opgen.ir.plan import resolve
from opgen.language.trace import DRAW_OFFSET

_MEAN = 0.25  # values centred on 0 would hide a wrong mean
_OTHER_INTEGERS = 8  # the range of an integer that indexes nothing
_MOVES = (Op.RESHAPE, Op.WINDOW, Op.GATHER, Op.STOP, Op.NARROW)


def run_time_sizes(ports: Sequence[Port]) -> list[str]:
    """The names of the run-time sizes, with that of `...` first."""
    names = dict.fromkeys(size for port in ports for size in port.shape if isinstance(size, str))
    return sorted(names, key=lambda name: not name.startswith("..."))


def shape_of(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(resolve(size, sizes) for size in port.shape)


def floats(port: Port, sizes: Mapping[str, int], rng: np.random.Generator, terms: int = 1) -> np.ndarray:
    """Normal draws. The weights of a sum of several `terms` are scaled to keep that sum near 1."""
    values = rng.normal(_MEAN if terms == 1 else 0, 1 / math.sqrt(terms), shape_of(port, sizes))
    return np.asarray(values).astype(dtypes.to_numpy(port.dtype))


def arrays(graph: Graph, sizes: Mapping[str, int], rng: np.random.Generator) -> list[np.ndarray]:
    """An array for each input. An integer lies within the axis that it indexes, or whose length it gives."""

    def count(axes: Axes) -> int:
        return math.prod(resolve(axis.size, sizes) for axis in axes)

    nodes, drawn = graph.nodes(), []
    terms = {_source(node.args[1]): count(node.over) for node in nodes if node.op is Op.DOT}
    for port in graph.inputs:
        if dtypes.holds_floats(port.dtype):
            drawn.append(floats(port, sizes, rng, max(terms.get(graph.read(port), 1), 1)))
            continue
        ends = (count(axes) + inclusive for axes, inclusive in _ranges(nodes, graph.read(port)))
        end = 2 if port.dtype == "bool" else min(min(ends, default=_OTHER_INTEGERS), dtypes.int_range(port.dtype)[1])
        drawn.append(np.asarray(rng.integers(0, max(end, 1), shape_of(port, sizes))).astype(port.dtype))
    return drawn


def _source(node: Node) -> Node:
    while node.op in _MOVES:
        node = node.args[0]
    return node


def _ranges(nodes: Sequence[Node], integer: Node) -> Iterator[tuple[Axes, bool]]:
    """The axes that an integer input is measured against, each with whether their size itself is valid."""
    derived = {integer}
    for node in nodes:
        carriers = node.args[:1] if node.op in _MOVES else node.args
        if node.dtype == "int64" and derived.intersection(carriers):
            derived.add(node)
        if node.op in (Op.GATHER, Op.SCATTER) and node.args[1] in derived:
            yield node.over if node.op is Op.GATHER else node.into, False
        elif node.op is Op.SCAN and node.args[0] in derived:
            yield node.over, True
        elif node.op in COMPARISONS and derived.intersection(node.args):
            others = walk(arg for arg in node.args if arg not in derived)
            yield from ((other.into, node.op is not Op.EQ) for other in others if other.op is Op.IOTA)


def scalars(bound: Bound) -> dict[str, float]:
    """The run-time scalars of the bound call, in the function's order. A key that is not given is a fixed one."""
    given, match = {**bound.arguments.scalars, DRAW_OFFSET: 0}, bound.match
    for name in match.trace.keys:
        given[name] = random.key_of(keys.key(0) if given.get(name) is None else given[name], ADAPTER, ())
    return {
        name: given[name] if type(given[name]) in (float, int) else given[name].item()
        for name in match.function.scalars
    }
