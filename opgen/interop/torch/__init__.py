"""PyTorch tensors. The modules beside it hold their memory, autograd, scalars, keys, compilation and sharding."""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from opgen import options
from opgen.interop.torch import autograd as torch_autograd
from opgen.interop.torch import dispatch
from opgen.interop.torch import keys as torch_keys
from opgen.interop.torch import scalars as torch_scalars
from opgen.interop.torch.dispatch import Job
from opgen.interop.torch.memory import TensorMemory
from opgen.runtime.arrays import SYMBOLIC, Adapter, Device, Pullback, Shape
from opgen.runtime.function import Function

SYMBOLIC.update({torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool})

_ANY_SIZE = 7919  # for a size that depends on data; a prime, so that it passes for no other by chance


class TorchAdapter(TensorMemory):
    def layout(self, array: Any) -> Hashable | None:
        return (self.describe(array), array.stride()) if dispatch.has_memory((array,)) else None

    def placement(self, array: Any) -> tuple[Any, int | None, Shape | None]:
        while torch._C._functorch.is_gradtrackingtensor(array):
            array = torch._C._functorch.get_unwrapped(array)
        if not torch._C._has_storage(array):
            return None, None, array.stride()
        storage = array.untyped_storage()
        if type(array) in (torch.Tensor, torch.nn.Parameter) and storage.device.type != "meta":
            return None, array.data_ptr(), array.stride()
        return storage._cdata, array.storage_offset() * array.element_size(), array.stride()

    def strides(self, array: Any) -> Shape | None:
        strides = tuple([n if isinstance(n, int) else n.node.hint for n in array.stride()])
        return None if None in strides else strides

    def number(self, array: Any) -> float | int | None:
        return array.item() if array.is_cpu and dispatch.has_memory((array,)) else None

    def differentiates(self, scalar: Any) -> bool:
        return self.watches((scalar,))

    def by_value(self, scalar: Any) -> bool:
        return isinstance(scalar, torch.Tensor) and scalar.is_cpu

    def example_size(self, size: Any) -> int:
        hint = size if isinstance(size, int) else size.node.hint
        return _ANY_SIZE if hint is None else hint

    def draw_key(self, arrays: Sequence[Any]) -> Any:
        return torch_keys.next_key(None, arrays)

    def stateful_key(self, draw: Callable[[], Any], arrays: Sequence[Any]) -> Any:
        return torch_keys.next_key(draw, arrays)

    def apply(self, function: Function, arrays: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
        if arrays and arrays[0].is_cuda and dispatch.traced():
            function, arrays, scalars = torch_scalars.on_device(function, arrays, scalars)
        return torch_autograd.apply(function, arrays, scalars, self._options(function, arrays))

    def autocast(self, device: Device) -> str | None:
        kind = "cpu" if device is None else "cuda"
        return str(torch.get_autocast_dtype(kind)).removeprefix("torch.") if torch.is_autocast_enabled(kind) else None

    def _options(self, function: Function, arrays: Sequence[Any]) -> options.Options:
        dtype = self.autocast(self.describe(arrays[0])[2]) if function.has_dot and arrays else None
        return dataclasses.replace(options.current(), autocast=dtype) if dtype else options.current()

    def vjp(
        self, function: Function, arrays: Sequence[Any], scalars: Sequence[float], wrt: tuple[int, ...]
    ) -> tuple[list[Any], Pullback]:
        chosen = self._options(function, arrays)
        if chosen.autocast or self.watches([*arrays, *scalars]):
            outputs, fast = self.apply(function, arrays, scalars), None
        else:
            outputs, fast = super().vjp(function, arrays, scalars, wrt)

        def pullback(cotangents: Sequence[Any]) -> list[Any]:
            if fast and not self.watches([cotangent for cotangent in cotangents if cotangent is not None]):
                return fast(cotangents)
            found = torch_autograd.gradients(Job(function, chosen), arrays, scalars, wrt, cotangents)
            return [found.get(number) for number in wrt]

        return outputs, pullback

    def watches(self, arrays: Sequence[Any]) -> bool:
        if torch.is_grad_enabled():
            for array in arrays:
                if getattr(array, "requires_grad", False):
                    return True
        return dispatch.transformed() or not dispatch.has_memory(arrays)

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)


ADAPTER = TorchAdapter()


def adapter_for(cls: type) -> Adapter | None:
    if not issubclass(cls, torch.Tensor):
        return None
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed and issubclass(cls, distributed.DTensor):
        from opgen.interop.torch import dtensor as torch_dtensor

        return torch_dtensor.ADAPTER
    return ADAPTER
