"""The reference back end: the spec as traced, in NumPy float64, with the bare chain rule for its derivatives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgen.ir.evaluate import Evaluator, Value
from opgen.ir.graph import Graph, Port
from opgen.ir.plan import Buffer, resolve


def sizes_of(ports: Sequence[Port | Buffer], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The run-time sizes that arrays of these shapes give to their ports."""
    pairs = (pair for port, shape in zip(ports, shapes) for pair in zip(port.shape, shape))
    return {name: size for name, size in pairs if isinstance(name, str)}


def evaluator(graph: Graph, arrays: Sequence[np.ndarray], scalars: Mapping[str, float], **options: Any) -> Evaluator:
    sizes = sizes_of(graph.inputs, [array.shape for array in arrays])
    values = {
        port.name: Value(array.reshape([resolve(axis.size, sizes) for axis in port.axes]), port.axes)
        for port, array in zip(graph.inputs, arrays)
    }
    return Evaluator(values, scalars, sizes, **options)


def evaluate(
    graph: Graph, arrays: Sequence[np.ndarray], scalars: Mapping[str, float], **options: Any
) -> list[np.ndarray]:
    """The outputs of a graph with no requirements left, before they are rounded to their dtypes."""
    return outputs(graph, evaluator(graph, arrays, scalars, **options))


def outputs(graph: Graph, run: Evaluator) -> list[np.ndarray]:
    return [
        run.spread(value, port.axes).reshape([resolve(size, run.sizes) for size in port.shape])
        for port, value in zip(graph.outputs, run(graph.values))
    ]
