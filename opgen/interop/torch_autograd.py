"""Records a function for PyTorch's autograd and for `torch.func`. Each derivative is a transformed function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opgen import options
from opgen.errors import ArgumentError
from opgen.interop import torch_dispatch
from opgen.interop.torch_dispatch import Job
from opgen.interop.torch_memory import MEMORY
from opgen.ir.plan import Launch
from opgen.ir.transforms import Batch, InMemory, Jvp, Vjp
from opgen.runtime.function import Function

_FIRST = 2  # in both autograd Functions, the job and the scalars come before the arrays


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch_dispatch.transforms_active() or forward_ad._current_level >= 0


def apply(function: Function, arrays: Sequence[Any], scalars: Sequence[Any], chosen: options.Options) -> list[Any]:
    if transformed():
        return list(Composable.apply(Job(function, chosen), tuple(scalars), *arrays))
    if torch.is_grad_enabled():
        wanted = [number for number, array in enumerate(arrays) if array.requires_grad]
        if wanted and (wrt := function.reached(wanted, function.floats)):
            return list(Saving.apply(Job(function, chosen, wrt), scalars, *arrays))
        if wanted:
            arrays = [array.detach() for array in arrays]
    return torch_dispatch.run(Job(function, chosen), arrays, list(map(torch_dispatch.detached, scalars)))


def gradients(
    job: Job, arrays: Sequence[Any], scalars: Sequence[Any], wrt: Sequence[int], cotangents: Sequence[Any]
) -> dict[int, Any]:
    """The gradients by input, from the inputs alone, so that they can be differentiated again.

    Saved values would be taken for constants: that passes `gradcheck`, and gives wrong second derivatives.
    """
    present = tuple(number for number in job.function.floats if cotangents[number] is not None)
    reached = job.function.reached(wrt, present)
    if not reached:
        return {}
    given = [*arrays, *(cotangents[number] for number in present)]
    return dict(zip(reached, apply(job.function.transformed(Vjp(reached, present)), given, scalars, job.options)))


def _remember(ctx: Any, job: Job, scalars: Sequence[Any], outputs: Sequence[Any]) -> None:
    ctx.job, ctx.scalars = job, scalars
    ctx.set_materialize_grads(False)
    if len(job.function.floats) < len(outputs):
        ctx.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))


_unread: dict[tuple[Job, bool], tuple[int, ...]] = {}


def _unread_inputs(job: Job, tensor: Any) -> tuple[int, ...]:
    """The inputs that no gradient depends on, as dropout's does not on x. They need not be kept, or stay unchanged."""
    key = (job, tensor.is_cpu)
    if key not in _unread:
        program = job.program(tensor)
        found: tuple[int, ...] = ()
        plan = program.backward if program and not program.forward.saved else None
        if plan and all(isinstance(step, Launch) for step in plan.steps):
            found = tuple(n for n, b in enumerate(plan.inputs[: len(job.function.inputs)]) if not b.alignment)
        _unread[key] = found
    return _unread[key]


class Saving(torch.autograd.Function):
    """The usual case: the forward saves values for the backward. It costs a fifth of a call of `Composable`."""

    @staticmethod
    def forward(ctx: Any, job: Job, scalars: Sequence[Any], *arrays: Any) -> tuple[Any, ...]:
        results, count = torch_dispatch.run(job, arrays, scalars), len(job.function.outputs)
        _remember(ctx, job, scalars, results[:count])
        ctx.unread = {number: MEMORY.describe(arrays[number]) for number in _unread_inputs(job, arrays[0])}
        ctx.save_for_backward(*(None if n in ctx.unread else x for n, x in enumerate(arrays)), *results[count:])
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        function, chosen, wrt, _ = job = ctx.job
        count, present = len(function.inputs), tuple([n for n in function.floats if cotangents[n] is not None])
        reached, found = function.reached(wrt, present), {}
        if reached:
            given, kept = [cotangents[number] for number in present], list(ctx.saved_tensors)
            for number, (dtype, shape, device) in ctx.unread.items():
                kept[number] = MEMORY.empty((), dtype, device).expand(shape)
            if torch.is_grad_enabled() or transformed():
                found = gradients(job, kept[:count], ctx.scalars, wrt, cotangents)
            else:
                arrays = [*kept[:count], *given, *kept[count:]]
                found = dict(zip(reached, torch_dispatch.run(Job(function, chosen, wrt, present), arrays, ctx.scalars)))
        return (None, None, *map(found.get, range(count)))


class Composable(torch.autograd.Function):
    """Under `torch.func` and forward mode: rules that nest in any order, with nothing saved but the inputs."""

    @staticmethod
    def forward(job: Job, scalars: Sequence[Any], *arrays: Any) -> tuple[Any, ...]:
        return tuple(torch_dispatch.run(job, arrays, scalars))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _remember(ctx, inputs[0], inputs[1], output)
        ctx.save_for_backward(*inputs[_FIRST:])
        ctx.save_for_forward(*inputs[_FIRST:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        arrays = ctx.saved_tensors
        wrt = [number for number, needed in enumerate(ctx.needs_input_grad[_FIRST:]) if needed]
        return (None, None, *map(gradients(ctx.job, arrays, ctx.scalars, wrt, cotangents).get, range(len(arrays))))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        function, arrays, tangents = ctx.job.function, ctx.saved_tensors, tangents[_FIRST:]
        wrt = function.reached([n for n, tangent in enumerate(tangents) if tangent is not None], function.floats)
        if wrt:
            given = [*arrays, *(tangents[number].to(arrays[number].dtype) for number in wrt)]
            found = apply(function.transformed(Jvp(wrt)), given, ctx.scalars, ctx.job.options)
        else:  # PyTorch wants a tangent for each float output
            shapes, device = function.output_shapes([x.shape for x in arrays]), MEMORY.describe(arrays[0])[2]
            found = [MEMORY.full(shapes[n], 0, function.outputs[n].dtype, device) for n in function.floats]
        return tuple(map(dict(zip(function.floats, found)).get, range(len(function.outputs))))

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], job: Job, scalars: Sequence[Any], *arrays: Any) -> tuple[Any, Any]:
        function, pairs = job.function, list(zip(arrays, dims[_FIRST:]))
        varying = {name: (x, dim) for name, x, dim in zip(function.scalars, scalars, dims[1]) if dim is not None}
        if varying:  # a scalar that differs along the mapped dimension is one more input
            for name, (x, _) in varying.items():
                if x.device != arrays[0].device:
                    raise ArgumentError(f"vmap maps {name}, so it must be on {arrays[0].device} with the tensors.")
            scalars = [x for name, x in zip(function.scalars, scalars) if name not in varying]
            stored = tuple((name, MEMORY.describe(x)[0]) for name, (x, _) in varying.items())
            function, pairs = function.transformed(InMemory(stored)), pairs + list(varying.values())
        mapped = tuple(number for number, (_, dim) in enumerate(pairs) if dim is not None)
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in pairs]
        outputs = apply(function.transformed(Batch(mapped)), moved, scalars, job.options)
        return tuple(outputs), (0,) * len(outputs)
