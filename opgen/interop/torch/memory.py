"""PyTorch tensors as memory: what the runtime needs to launch kernels on them. Autograd sees none of it."""

import functools
import operator
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.runtime import changes
from opgen.runtime.arrays import Adapter, Changed, Device, Shape, host_view

META = -1  # the device of a tensor that has no data
DTYPES = {name: getattr(torch, name) for name in dtypes.ALL}

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@functools.cache
def torch_device(device: Device) -> Any:
    return torch.device("cpu" if device is None else "meta" if device == META else f"cuda:{device}")


def _device_of(tensor: Any) -> Device:
    if tensor.is_cuda:
        return tensor.get_device()
    if tensor.is_meta:
        return META
    raise ArgumentError(f"opgen runs on CUDA devices and on the host, and a tensor is on {tensor.device}. Move it.")


def _lacks_counter(tensor: Any) -> bool:
    """Whether a tensor has memory but no version counter, as one that `torch.inference_mode` has made."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.is_inference() and plain and torch._C._has_storage(tensor) and not tensor.is_meta


class TensorMemory(Adapter):
    """Never calls `tensor.numpy()`: that makes a storage non-resizable, and FSDP2 resizes its parameters'."""

    name = "PyTorch"
    address: Any = operator.methodcaller("data_ptr")  # every warm call uses it, so it takes no Python frame

    def describe(self, array: Any) -> tuple[str, Shape, Device]:
        if array.layout is not torch.strided or array.is_nested:
            raise ArgumentError("opgen takes dense tensors, and one is sparse or nested. Make it dense, or pad it.")
        name = _NAMES.get(array.dtype) or str(array.dtype).removeprefix("torch.")
        return name, tuple(array.shape), None if array.is_cpu else _device_of(array)

    def memory(self, array: Any) -> tuple[int, Shape | None]:
        address = array.data_ptr()
        if not address and array.numel():
            raise ArgumentError(f"A {type(array).__name__} of shape {tuple(array.shape)} has no memory of its own.")
        return address, array.stride()

    def layout(self, array: Any) -> Hashable | None:
        return self.describe(array), array.stride()

    def layouts(self, arrays: Sequence[Any]) -> Any:
        if not all(map(torch._C._has_storage, arrays)) or any(map(operator.attrgetter("is_nested"), arrays)):
            return None
        described = map(operator.attrgetter("dtype", "shape", "device"), arrays)
        return list(described), list(map(torch.Tensor.is_contiguous, arrays))

    def empty(self, shape: Shape, dtype: str, device: Device) -> Any:
        return torch.empty(shape, dtype=DTYPES[dtype], device=torch_device(device))

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        return torch.full(shape, value, dtype=DTYPES[dtype], device=torch_device(device))

    def copy_into(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def view(self, owner: Any, address: int, shape: Shape, strides: Shape) -> Any:
        offset = owner.storage_offset() + (address - owner.data_ptr()) // owner.element_size()
        return owner.detach().as_strided(shape, strides, offset)

    def astype(self, array: Any, dtype: str) -> Any:
        return array.to(DTYPES[dtype])

    def concatenate(self, arrays: Sequence[Any], dtype: str) -> Any:
        return torch.cat([array.reshape(-1).to(DTYPES[dtype]) for array in arrays])

    def to_numpy(self, array: Any) -> np.ndarray:
        on_host = array.detach().cpu().resolve_neg()
        return host_view(self, on_host).copy()

    def from_numpy(self, array: np.ndarray, device: Device) -> Any:
        on_host = self.empty(array.shape, array.dtype.name, None)
        host_view(self, on_host)[...] = array
        return on_host.to(torch_device(device))

    def stream(self, device: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device)  # what torch.cuda.current_stream wraps in an object

    def using_stream(self, device: int, stream: int) -> AbstractContextManager[Any]:
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, torch_device(device)))

    def sort(self, keys: Any, order: Any, begin: Any, end: Any) -> None:
        in_order, places = torch.sort(keys, stable=True)
        wanted = torch.arange(begin.numel(), dtype=keys.dtype, device=keys.device)
        order.copy_(places)
        begin.copy_(torch.searchsorted(in_order, wanted, side="left"))
        end.copy_(torch.searchsorted(in_order, wanted, side="right"))

    def written(self, arrays: Sequence[Any]) -> None:
        torch.autograd.graph.increment_version(list(arrays))  # else a backward would use the new values silently
        for array in filter(_lacks_counter, filter(torch.Tensor.is_inference, arrays)):
            changes.note_write(self, array, array.untyped_storage().data_ptr())

    def watch(self, array: Any) -> Changed | None:
        if not array.is_inference():
            version = array._version
            return lambda: array._version != version
        if not _lacks_counter(array):
            return None
        if array.is_cpu:
            return changes.by_checksum(host_view(self, array))
        return changes.by_own_writes(self, array, array.untyped_storage().data_ptr())


MEMORY = TensorMemory()
