"""Turns scalars that are host tensors into inputs, where passing their values to a kernel would lose something."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opgen.interop.torch import dispatch
from opgen.interop.torch.dispatch import LIBRARY
from opgen.interop.torch.memory import MEMORY
from opgen.ir.transforms import InMemory
from opgen.runtime.function import Function

Call = tuple[Function, Sequence[Any], Sequence[Any]]  # a function, its arrays and its scalars


def in_memory(function: Function, arrays: Sequence[Any], scalars: Sequence[Any], moved: Mapping[int, Any]) -> Call:
    """The same call with these tensors, by their number among the scalars, as further inputs on the arrays' device."""
    if not moved:
        return function, arrays, scalars
    stored = tuple((function.scalars[number], MEMORY.describe(tensor)[0]) for number, tensor in moved.items())
    placed = [tensor.to(arrays[0].device) if arrays else tensor for tensor in moved.values()]
    rest = [scalar for number, scalar in enumerate(scalars) if number not in moved]
    return function.transformed(InMemory(stored)), [*arrays, *placed], rest


def trained(function: Function, arrays: Sequence[Any], scalars: Sequence[Any]) -> Call:
    """The same call with each scalar that requires a gradient as an input. Its requirements are still checked here."""
    moved = {number: scalar for number, scalar in enumerate(scalars) if getattr(scalar, "requires_grad", False)}
    if moved and function.checked_scalars and dispatch.has_memory(scalars):
        function.check([array.shape for array in arrays], dispatch.as_numbers(scalars))
    return in_memory(function, arrays, scalars, moved)


def on_device(function: Function, arrays: Sequence[Any], scalars: Sequence[Any]) -> Call:
    """The same call for a graph of CUDA tensors, with each scalar that the graph holds as a tensor on their device.

    The graph may become a CUDA graph, whose replays repeat every kernel argument and read nothing on the host.
    """

    def placed(tensor: Any) -> Any:
        differentiated = (tensor.requires_grad and torch.is_grad_enabled()) or dispatch.transformed()
        if differentiated and tensor.is_floating_point():
            return tensor  # `in_memory` moves it with a copy, which has a derivative
        return torch.ops.opgen.scalar.default(tensor.detach(), arrays[0].device)

    held = enumerate(map(dispatch.as_tensor, scalars))
    return in_memory(function, arrays, scalars, {n: placed(tensor) for n, tensor in held if tensor is not None})


def _store_scalar(held: Any, device: Any) -> Any:
    """A fill takes its value as an argument. A copy from the host would make the host wait."""
    return torch.full((), held.item(), dtype=held.dtype, device=device)


# The tag makes Inductor run it at every call, ahead of the CUDA graph.
LIBRARY.define("scalar(Tensor held, Device device) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
LIBRARY.impl("scalar", _store_scalar, "CompositeExplicitAutograd")
torch.library.register_fake("opgen::scalar", lambda held, device: held.new_empty((), device=device), lib=LIBRARY)
