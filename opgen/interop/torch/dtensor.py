"""Runs an op on DTensors: each rank on its own shard, with PyTorch's collectives around the kernels.

Along each dimension of the mesh, the first input that is sharded on an axis that `sharding` can cut decides. Every
other input is sharded on the same axis if it has it, and replicated if not.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from opgen import random
from opgen.errors import ArgumentError
from opgen.interop.torch import ADAPTER as LOCAL
from opgen.interop.torch import TorchAdapter, sharding
from opgen.ir.graph import Port
from opgen.ir.nodes import Axis
from opgen.language.trace import DRAW_OFFSET, Place, Trace
from opgen.runtime import calls
from opgen.runtime.arrays import Adapter, Pullback, Shape, contiguous_strides
from opgen.runtime.binding import Arguments
from opgen.runtime.calls import Match
from opgen.runtime.function import Function

_SCALAR = Port("scalar", "float64", ())  # for the placement of a scalar's gradient, which is a 0-d weight's


class Choice(NamedTuple):
    """What one dimension of the mesh shards."""

    place: Place  # the first array that has the dimension, and where
    axis: Axis
    joined: tuple[int, ...]  # the dimensions of that array which the axis joins


def _first_place(trace: Trace, place: Place) -> Place:
    return dict(trace.tied).get(place, place)


def _choose(match: Match, arrays: Sequence[Any], mesh_dim: int) -> Choice | None:
    for number, array in enumerate(arrays):
        if type(placement := array.placements[mesh_dim]) is Shard:
            first, dim = place = _first_place(match.trace, (number, placement.dim))
            groups = zip(match.function.inputs[first].axes, match.trace.input_groups[first])
            axis, joined = next(pair for pair in groups if dim in pair[1])
            if sharding.can_cut(match.function, axis):
                return Choice(place, axis, joined)
    return None


def _placements(choices: Sequence[Choice | None], places: Sequence[Any]) -> tuple[Any, ...]:
    """For an array whose dimensions are first seen at `places`."""
    return tuple(Shard(places.index(c.place)) if c and c.place in places else Replicate() for c in choices)


def _placed(array: Any, placements: tuple[Any, ...]) -> Any:
    return array if tuple(array.placements) == placements else array.redistribute(placements=placements)


def _cuts(
    choices: Sequence[Choice | None], mesh: Any, shapes: Sequence[Shape]
) -> tuple[tuple[sharding.Cut, ...], dict[str, Any]]:
    """The cuts and their scalars. PyTorch gives each rank a chunk of the rounded-up size, so the last are short."""
    spans: dict[Choice, tuple[Any, Any]] = {}
    for mesh_dim, (choice, rank) in enumerate(zip(choices, mesh.get_coordinate())):
        if choice:
            start, size = spans.get(choice, (0, shapes[choice.place[0]][choice.place[1]]))
            chunk = (size + mesh.size(mesh_dim) - 1) // mesh.size(mesh_dim)
            skipped = torch.sym_min(rank * chunk, size)
            spans[choice] = start + skipped, torch.sym_min(chunk, size - skipped)
    cuts, scalars = [], {DRAW_OFFSET: 0}
    for number, choice in enumerate(sorted(spans, key=lambda choice: choice.place, reverse=True)):
        (first, dim), (start, size) = choice.place, spans[choice]
        inner = math.prod(shapes[first][d] for d in choice.joined if d > dim)
        parts = {
            "start": start * inner,
            "local": torch.sym_max(size * inner, 1),
            "whole": shapes[first][dim] * inner,
            "size": math.prod(shapes[first][d] for d in choice.joined),
        }
        cuts.append(sharding.Cut(choice.axis, dim == choice.joined[0]))
        scalars |= {DRAW_OFFSET: parts["start"]} | {sharding.scalar_name(number, p): x for p, x in parts.items()}
    return tuple(cuts), scalars


def _partial(choices: Sequence[Choice | None], stage: sharding.Stage, port: Port) -> list[bool]:
    """Along which dimensions of the mesh a stage has only a part of this result, or of this input's gradient."""
    return [bool(choice and choice.axis in stage.axes and choice.axis not in port.axes) for choice in choices]


def _local(array: Any, partial: Sequence[bool]) -> Any:
    """Without `grad_placements`, a replicated weight would silently get the gradient of this rank's rows alone."""
    return array.to_local(grad_placements=[Partial() if p else own for p, own in zip(partial, array.placements)])


def _total(part: Any, mesh: Any, partial: Sequence[bool]) -> Any:
    """The sum along the `partial` dimensions of the mesh. Along the others it is only called replicated."""
    parts = DTensor.from_local(part, mesh, [Partial() if p else Replicate() for p in partial])
    whole = parts.redistribute(placements=[Replicate()] * mesh.ndim)
    # The backward of `from_local` adds up the ranks' partial gradients. That of `redistribute` does so only from 2.11.
    return DTensor.from_local(whole.to_local(), mesh)


def _mesh_of(arguments: Arguments) -> Any:
    values = (*arguments.arrays, *arguments.scalars.values())
    mesh, *others = (value.device_mesh for value in values if isinstance(value, DTensor))
    if any(other != mesh for other in others):
        raise ArgumentError(f"{arguments.spec.name} is given DTensors on different meshes. Put them on one.")
    return mesh


class DTensorAdapter(TorchAdapter):
    name = "DTensor"
    priority = 1
    sharded = True

    def call_sharded(self, arguments: Arguments, match: Match) -> Any:
        mesh, trace = _mesh_of(arguments), match.trace
        arrays = []
        for array, given in zip(arguments.arrays, arguments.given):
            owned = array if given.adapter in (self, LOCAL) else LOCAL.adopt(array, given.adapter, given.path)
            arrays.append(owned if given.adapter is self else DTensor.from_local(owned, mesh))
        choices = [_choose(match, arrays, mesh_dim) for mesh_dim in range(mesh.ndim)]
        for number, array in enumerate(arrays):
            places = [_first_place(trace, (number, dim)) for dim in range(array.ndim)]
            arrays[number] = _placed(array, _placements(choices, places))

        shards = [array.detach().to_local() for array in arrays]
        shapes = [tuple(shard.shape) for shard in shards]
        cuts, values = _cuts(choices, mesh, arguments.shapes)
        values |= {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in arguments.scalars.items()}
        trained = {
            name: DTensor.from_local(x, mesh) for name, x in values.items() if getattr(x, "requires_grad", False)
        }
        values |= {name: random.key_of(values.get(name), LOCAL, shards) for name in trace.keys}

        ports, local = trace.port_shapes(shapes), match._replace(adapter=LOCAL)
        outputs: dict[int, Any] = {}
        for stage in sharding.stages(match.function, cuts):
            inputs = [
                _local(array, _partial(choices, stage, port)) if number in stage.reads else array.detach().to_local()
                for number, (array, port) in enumerate(zip(arrays, stage.function.inputs))
            ]
            own = {name: _local(x, _partial(choices, stage, _SCALAR)) for name, x in trained.items()}
            inputs = [x.reshape(shape) for x, shape in zip(inputs, ports)]
            call = calls.with_scalars(local, stage.function, inputs, values | own)
            results = LOCAL.apply(call.function, call.arrays, call.scalars)
            outputs.update(zip(stage.outputs, results))
            for part, port in zip(results, () if stage.outputs else stage.function.outputs):
                arrays.append(_total(part, mesh, _partial(choices, stage, port)))
                ports.append(tuple(part.shape))

        found = []
        for number, (part, whole) in enumerate(zip(trace.output_shapes(shapes), match.output_shapes)):
            shard, placements = outputs[number].reshape(part), _placements(choices, trace.output_dims[number])
            layout = {"shape": torch.Size(whole), "stride": contiguous_strides(whole)}
            found.append(DTensor.from_local(shard, mesh, placements, **layout))
        return found[0] if trace.single else tuple(found)

    def reshape(self, array: Any, shape: Shape) -> Any:
        raise _only_calls()

    def adopt(self, array: Any, owner: Adapter, path: str) -> Any:
        raise _only_calls()

    def apply(self, function: Function, arrays: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
        raise _only_calls()

    def vjp(
        self, function: Function, arrays: Sequence[Any], scalars: Sequence[float], wrt: tuple[int, ...]
    ) -> tuple[list[Any], Pullback]:
        raise _only_calls()


def _only_calls() -> ArgumentError:
    return ArgumentError(
        "DTensors work in a plain call of an op, with PyTorch's autograd for gradients. "
        "For anything else, pass `tensor.to_local()`."
    )


ADAPTER = DTensorAdapter()
