"""The ways to make one op from another. Each knows its ports without deriving anything, so that a framework can
ask for shapes before a kernel exists. `opgen.autodiff` makes the graphs of the two that differentiate.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Port
from opgen.ir.nodes import Axis, Node, Op

Ports = tuple[Port, ...]


def _derived(ports: Iterable[Port], taken: Iterable[Port], pattern: str) -> Ports:
    names, result = {port.name for port in taken}, []
    for port in ports:
        name = pattern.format(port.name)
        while name in names:
            name += "_"
        names.add(name)
        result.append(Port(name, port.dtype, port.dims, scalar=port.scalar))
    return tuple(result)


@dataclass(frozen=True)
class Vjp:
    """The backward: from the inputs and the cotangents of the outputs `present`, the gradients of the inputs `wrt`."""

    wrt: tuple[int, ...]
    present: tuple[int, ...]

    def ports(self, inputs: Ports, outputs: Ports) -> tuple[Ports, Ports]:
        cotangents = _derived([outputs[number] for number in self.present], inputs + outputs, "d{}")
        gradients = _derived([inputs[number] for number in self.wrt], inputs + outputs + cotangents, "d{}")
        return inputs + cotangents, gradients


@dataclass(frozen=True)
class Jvp:
    """From the inputs and the tangents of the inputs `wrt`, the tangent of each float output."""

    wrt: tuple[int, ...]

    def ports(self, inputs: Ports, outputs: Ports) -> tuple[Ports, Ports]:
        given = _derived([inputs[number] for number in self.wrt], inputs + outputs, "{}_tangent")
        floats = [port for port in outputs if dtypes.is_float(port.dtype)]
        return inputs + given, _derived(floats, inputs + outputs + given, "{}_tangent")


@dataclass(frozen=True)
class Batch:
    """The op mapped over a new first dimension, which the inputs `mapped` and every output have."""

    mapped: tuple[int, ...]

    def axis(self, ports: Ports) -> Axis:
        depth = len({axis for port in ports for axis in port.axes if axis.name.startswith("...map")})
        return Axis(f"...map{depth}", f"...map{depth}")

    def ports(self, inputs: Ports, outputs: Ports) -> tuple[Ports, Ports]:
        def widen(port: Port) -> Port:
            return dataclasses.replace(port, dims=((self.axis(inputs),), *port.dims))

        return tuple(widen(p) if n in self.mapped else p for n, p in enumerate(inputs)), tuple(map(widen, outputs))

    def apply(self, graph: Graph) -> Graph:
        axis, (inputs, outputs) = self.axis(graph.inputs), self.ports(graph.inputs, graph.outputs)
        mapped = {graph.read(graph.inputs[number]) for number in self.mapped}

        def widen(node: Node) -> Node | None:
            return build.rebuild(node, (), into=(*node.into, axis)) if node in mapped or node.op is Op.HOLE else None

        return dataclasses.replace(graph.rewrite(widen), inputs=inputs, outputs=outputs)


@dataclass(frozen=True)
class InMemory:
    """The op with some scalars, given as (name, stored dtype), read from 0-d arrays that follow its other inputs.

    A float among them can be differentiated like any other input.
    """

    scalars: tuple[tuple[str, str], ...]

    def ports(self, inputs: Ports, outputs: Ports) -> tuple[Ports, Ports]:
        return (*inputs, *(Port(name, dtype, (), scalar=True) for name, dtype in self.scalars)), outputs

    def apply(self, graph: Graph) -> Graph:
        inputs, _ = self.ports(graph.inputs, graph.outputs)
        reads = {port.name: graph.read(port) for port in inputs[len(graph.inputs) :]}

        def read(node: Node) -> Node | None:
            return build.cast(reads[node.attr], node.dtype) if node.op is Op.SCALAR and node.attr in reads else None

        scalars = tuple(node for node in graph.scalars if node.attr not in reads)
        return dataclasses.replace(graph.rewrite(read), inputs=inputs, scalars=scalars)


Transform = Vjp | Jvp | Batch | InMemory
