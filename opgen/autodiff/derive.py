"""Applies transforms to a graph. The backward is itself an op, of the inputs and the cotangents."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from opgen.autodiff.algebra import SumAlgebra, join_sums
from opgen.autodiff.cotangents import Algebra, Plain, PlainScalars
from opgen.autodiff.sweep import Sweep
from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, substitute, verify
from opgen.ir.nodes import Op, walk
from opgen.ir.transforms import Jvp, Transform, Vjp


def derive(graph: Graph, transforms: Iterable[Transform], *, plain: bool = False) -> Graph:
    """With `plain`, derivatives come from the bare chain rule, and share no fault with the algebra."""
    for transform in transforms:
        if isinstance(transform, Vjp):
            graph = _backward(graph, transform, plain)
        elif isinstance(transform, Jvp):
            graph = _tangent(graph, transform, plain)
        else:
            graph = transform.apply(graph)
    return verify(graph)


def _backward(graph: Graph, vjp: Vjp, plain: bool) -> Graph:
    inputs, outputs = vjp.ports(graph.inputs, graph.outputs)
    cotangents = zip(vjp.present, inputs[len(graph.inputs) :])
    seeds = [(graph.values[number], graph.read(port), frozenset(port.axes)) for number, port in cotangents]
    leaves = [graph.read(graph.inputs[number]) for number in vjp.wrt]
    names = dict(graph.names)
    algebra: Algebra[Any] = Plain() if plain else PlainScalars(SumAlgebra(graph, names), graph.compute)
    sweep = Sweep(algebra, seeds, leaves, names)
    values = tuple(map(sweep.gradient, leaves))
    values = values if plain else join_sums(values, set(graph.nodes()), names)
    for port, value in zip(outputs, values):
        masked = walk([value], lambda node: node.args[1:] if node.op is Op.WHERE else ())
        names |= {node: f"{port.name}_sum" for node in masked if node.op is Op.DOT and node not in names}
    return dataclasses.replace(graph, inputs=inputs, outputs=outputs, values=values, names=names)


def _tangent(graph: Graph, jvp: Jvp, plain: bool) -> Graph:
    """A backward is linear in its cotangents, so its own backward, taken at any of them, is the forward derivative."""
    floats = tuple(number for number, port in enumerate(graph.outputs) if dtypes.is_float(port.dtype))
    backward = _backward(graph, Vjp(jvp.wrt, floats), plain)
    cotangents = tuple(range(len(graph.inputs), len(backward.inputs)))
    twice = _backward(backward, Vjp(cotangents, tuple(range(len(jvp.wrt)))), plain)
    inputs, outputs = jvp.ports(graph.inputs, graph.outputs)
    known = {read: build.const(0, read.dtype) for read in (twice.read(twice.inputs[n]) for n in cotangents)}
    for old, new in zip(twice.inputs[len(backward.inputs) :], inputs[len(graph.inputs) :]):
        known[twice.read(old)] = twice.read(new)
    values = substitute(twice.values, known, twice.names)
    return dataclasses.replace(twice, inputs=inputs, outputs=outputs, values=values)
