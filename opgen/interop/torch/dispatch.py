"""Runs a function on tensors: at once where they have memory, and else as the operator `opgen::run`.

One operator serves every spec. It has no autograd formula: one from `register_autograd` makes `torch.func.jvp` give
zeros with no error. `autograd` differentiates around it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from opgen import options
from opgen.errors import BackendError
from opgen.interop.torch.memory import DTYPES, MEMORY, META
from opgen.ir.plan import Buffer, Program, resolve
from opgen.runtime import backends, reference, store
from opgen.runtime.function import Function

LIBRARY = torch.library.Library("opgen", "DEF")

_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
_NUMBERS = frozenset({float, int})
_modes, transforms_active = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active


class Job(NamedTuple):
    """A plain run; with `wrt`, a forward that also gives its saved values; with `present` too, that one's pullback."""

    function: Function
    options: options.Options
    wrt: tuple[int, ...] | None = None
    present: tuple[int, ...] | None = None

    def program(self, tensor: Any) -> Program | None:
        """What the forward and the pullback run where `tensor` is; None if they run no kernels."""
        device = MEMORY.describe(tensor)[2]
        with options.using(self.options):
            if device == META or backends.choose(device) == "reference":
                return None
            return self.function.program(self.function.variant(self.wrt))


def traced() -> bool:
    """Whether something watches each operator that this thread runs."""
    return bool(_modes()) or torch._C._is_tracing()


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return transforms_active() or forward_ad._current_level >= 0


def has_memory(values: Sequence[Any]) -> bool:
    """Whether each is a number, or a tensor whose memory a kernel can use as it lies."""
    if traced() or transforms_active():
        return False
    for value in values:
        if type(value) in _ORDINARY:
            if not torch._C._has_storage(value) or value.is_meta or value.is_neg() or value._is_zerotensor():
                return False
        elif type(value) not in _NUMBERS:
            return False
    return True


def run(job: Job, arrays: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
    """A scalar is a number, a symbolic number, or a 0-d tensor on the host."""
    if has_memory((*arrays, *scalars)):
        return _run(job, arrays, as_numbers(scalars))
    held = list(map(as_tensor, scalars))
    numbers = [scalar if tensor is None else 0 for scalar, tensor in zip(scalars, held)]
    return torch.ops.opgen.run.default(_name(job, arrays), list(arrays), numbers, held)


def as_numbers(scalars: Sequence[Any]) -> list[Any]:
    """The values of scalars that have memory."""
    return [scalar if type(scalar) in _NUMBERS else scalar.item() for scalar in scalars]


def as_tensor(scalar: Any) -> Any:
    """A scalar that a graph holds as a tensor, or else None. Only so is a changing float not baked into the graph."""
    if type(scalar) is torch.SymFloat:
        return torch.ones((), dtype=torch.float64, device="cpu") * scalar
    return scalar if isinstance(scalar, torch.Tensor) else None


def detached(scalar: Any) -> Any:
    return scalar.detach() if isinstance(scalar, torch.Tensor) else scalar


def _run(job: Job, arrays: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
    function, chosen, wrt, present = job
    if chosen is not options.current():
        with options.using(chosen):
            return _run(job, arrays, scalars)
    results, saved = function.call(MEMORY, arrays, scalars, wrt, present)
    return results + saved


_jobs: dict[str, Job] = {}


def _saved(job: Job, arrays: Sequence[Any]) -> tuple[Buffer, ...]:
    program = job.program(arrays[0]) if job.wrt is not None else None
    return tuple(buffer for plan in program.plans().values() for buffer in plan.saved) if program else ()


def _name(job: Job, arrays: Sequence[Any]) -> str:
    name = _hashed(job, _saved(job, arrays))
    _jobs[name] = job
    return name


@functools.cache
def _hashed(job: Job, saved: tuple[Buffer, ...]) -> str:
    """PyTorch's disk cache knows a job only by its name, so that holds a hash of all that decides the outputs."""
    direction = "" if job.present is None else "_backward"
    return f"{job.function.graph.name}{direction}:{store.digest(job.function.digest, repr((job[1:], saved)))[:32]}"


def _job(name: str) -> Job:
    if name not in _jobs:
        raise BackendError(f"This graph calls {name}, which another process traced. Export or trace it again here.")
    return _jobs[name]


def _execute(name: str, arrays: list[Any], numbers: list[Any], held: list[Any]) -> list[Any]:
    return _run(_job(name), arrays, [n if tensor is None else tensor.item() for n, tensor in zip(numbers, held)])


def _allocate(name: str, arrays: list[Any], numbers: list[Any], held: list[Any]) -> list[Any]:
    function, chosen, wrt, present = job = _job(name)
    sizes = reference.sizes_of(function.inputs, [array.shape for array in arrays])
    ports = function.outputs if present is None else [function.inputs[n] for n in function.reached(wrt or (), present)]
    results: list[Any] = [(port, [resolve(size, sizes) for size in port.shape]) for port in ports]
    if wrt is not None and present is None and (program := job.program(arrays[0])):
        results += program.saved_shapes(sizes, chosen.workspace)
    return [arrays[0].new_empty(shape, dtype=DTYPES[x.dtype]) for x, shape in results]


LIBRARY.define("run(str job, Tensor[] arrays, Scalar[] numbers, Tensor?[] held) -> Tensor[]")
LIBRARY.impl("run", _execute, "CompositeExplicitAutograd")
torch.library.register_fake("opgen::run", _allocate, lib=LIBRARY)
