"""Records a function for PyTorch's autograd and for `torch.func`. Each derivative is a transformed function."""

from collections.abc import Sequence
from typing import Any

import torch

from opgen import options
from opgen.interop.torch import dispatch
from opgen.interop.torch import scalars as torch_scalars
from opgen.interop.torch.dispatch import Job, transformed
from opgen.interop.torch.memory import MEMORY
from opgen.interop.torch.scalars import Call
from opgen.ir.plan import Launch
from opgen.ir.transforms import Batch, Jvp, Vjp
from opgen.runtime.function import Function


def apply(function: Function, arrays: Sequence[Any], scalars: Sequence[Any], chosen: options.Options) -> list[Any]:
    if transformed():
        return list(Composable.apply(Job(function, chosen), *arrays, *scalars))
    if torch.is_grad_enabled():
        function, arrays, scalars = torch_scalars.trained(function, arrays, scalars)
        wanted = [number for number, array in enumerate(arrays) if array.requires_grad]
        if wanted and (wrt := function.reached(wanted, function.floats)):
            return list(Saving.apply(Job(function, chosen, wrt), scalars, *arrays))
        if wanted:
            arrays = [array.detach() for array in arrays]
    return dispatch.run(Job(function, chosen), arrays, list(map(dispatch.detached, scalars)))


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


def _remember(ctx: Any, job: Job, outputs: Sequence[Any]) -> None:
    ctx.job = job
    ctx.set_materialize_grads(False)
    if len(job.function.floats) < len(outputs):
        ctx.mark_non_differentiable(*(output for n, output in enumerate(outputs) if n not in job.function.floats))


_unread: dict[tuple[Job, bool], tuple[int, ...]] = {}


def _unread_inputs(job: Job, tensor: Any) -> tuple[int, ...]:
    """The inputs that no gradient depends on, as dropout's does not on x. They need not be kept, or stay unchanged."""
    key = (job, tensor.is_cpu)
    if key not in _unread:
        program = job.program(tensor)
        found: tuple[int, ...] = ()
        plan = program.backward if program and not (program.forward.saved or program.chunked) else None
        if plan and all(isinstance(step, Launch) for step in plan.steps):
            found = tuple(n for n, b in enumerate(plan.inputs[: len(job.function.inputs)]) if not b.alignment)
        _unread[key] = found
    return _unread[key]


class Saving(torch.autograd.Function):
    """The usual case: the forward saves values for the backward. It costs a fifth of a call of `Composable`."""

    @staticmethod
    def forward(ctx: Any, job: Job, scalars: Sequence[Any], *arrays: Any) -> tuple[Any, ...]:
        results, count = dispatch.run(job, arrays, scalars), len(job.function.outputs)
        _remember(ctx, job, results[:count])
        ctx.scalars = scalars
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
                found = dict(zip(reached, dispatch.run(Job(function, chosen, wrt, present), arrays, ctx.scalars)))
        return (None, None, *map(found.get, range(count)))


def _with_inputs(function: Function, operands: Sequence[Any], chosen: Sequence[int]) -> tuple[Call, list[int]]:
    """The call in which the `chosen` operands, in ascending order, are all inputs; and their numbers there."""
    count = len(function.inputs)
    moved = {number - count: operands[number] for number in chosen if number >= count}
    numbers = [number for number in chosen if number < count] + list(range(count, count + len(moved)))
    return torch_scalars.in_memory(function, operands[:count], operands[count:], moved), numbers


def _operands(ctx: Any) -> list[Any]:
    return [number if tensor is None else tensor for tensor, number in zip(ctx.saved_tensors, ctx.numbers)]


class Composable(torch.autograd.Function):
    """Under `torch.func` and forward mode: rules that nest in any order, with nothing saved but the inputs.

    The operands are the arrays, then the scalars. A scalar is passed by value until a rule differentiates or maps it.
    """

    @staticmethod
    def forward(job: Job, *operands: Any) -> tuple[Any, ...]:
        count = len(job.function.inputs)
        return tuple(dispatch.run(job, operands[:count], operands[count:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        job, *operands = inputs
        _remember(ctx, job, output)
        tensors = [x if isinstance(x, torch.Tensor) else None for x in operands]
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in operands]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        operands, needed = _operands(ctx), [number for number, need in enumerate(ctx.needs_input_grad[1:]) if need]
        (function, arrays, scalars), wrt = _with_inputs(ctx.job.function, operands, needed)
        found = gradients(Job(function, ctx.job.options), arrays, scalars, wrt, cotangents)
        placed = {old: found[new].to(operands[old].device) for old, new in zip(needed, wrt) if new in found}
        return (None, *map(placed.get, range(len(operands))))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        given = {number: tangent for number, tangent in enumerate(tangents[1:]) if tangent is not None}
        (function, arrays, scalars), numbers = _with_inputs(ctx.job.function, _operands(ctx), list(given))
        given = dict(zip(numbers, given.values()))
        if wrt := function.reached(numbers, function.floats):
            inputs = [*arrays, *(given[n].to(arrays[n].device, arrays[n].dtype) for n in wrt)]
            found = apply(function.transformed(Jvp(wrt)), inputs, scalars, ctx.job.options)
        else:  # PyTorch wants a tangent for each float output
            shapes, device = function.output_shapes([x.shape for x in arrays]), MEMORY.describe(arrays[0])[2]
            found = [MEMORY.full(shapes[n], 0, function.outputs[n].dtype, device) for n in function.floats]
        return tuple(map(dict(zip(function.floats, found)).get, range(len(function.outputs))))

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], job: Job, *operands: Any) -> tuple[Any, Any]:
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(operands, dims[1:])]
        varying = [number for number, dim in enumerate(dims[1:]) if dim is not None]
        (function, arrays, scalars), mapped = _with_inputs(job.function, moved, varying)
        outputs = apply(function.transformed(Batch(tuple(mapped))), arrays, scalars, job.options)
        return tuple(outputs), (0,) * len(outputs)
