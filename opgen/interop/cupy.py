"""CuPy arrays."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import cupy
import numpy as np
from cupy import ndarray
from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice

from opgen.interop.numpy import dtype_name, element_strides
from opgen.ir import dtypes
from opgen.language.annotations import Int64
from opgen.ops import op
from opgen.runtime.arrays import Adapter, Device, Shape

_UNCHANGED = contextlib.nullcontext()
_dtype = functools.cache(dtypes.to_numpy)
_new = ndarray.__new__  # as in NumPy, this does all the work, and `__init__` only takes time

_captured_keys: list[Any] = []  # kept for good: nothing tells us when a graph is destroyed


@op
def advance_key(bits: Annotated[Int64, ""]) -> Annotated[Int64, ""]:
    return bits + 1


def on(device: Device) -> Any:
    """A context in which `device` is the current one."""
    return _UNCHANGED if cupy.cuda.runtime.getDevice() == device else cupy.cuda.Device(device)


def _can_view(array: Any, shape: Shape) -> bool:
    """Whether a reshape needs no copy. NumPy judges it, on an array of the same strides that it never reads."""
    try:
        np.lib.stride_tricks.as_strided(np.empty(1, f"V{array.itemsize}"), array.shape, array.strides).reshape(
            shape, copy=False
        )
    except ValueError:
        return False
    return True


class CuPyAdapter(Adapter):
    name = "CuPy"
    # Every warm call uses these two, so they take no Python frame.
    address: Any = operator.attrgetter("data.ptr")
    layout: Any = operator.attrgetter("dtype", "shape", "strides", "data.device_id")

    def describe(self, array: Any) -> tuple[str, Shape, Device]:
        return dtype_name(array.dtype), array.shape, array.data.device_id

    def memory(self, array: Any) -> tuple[int, Shape | None]:
        return array.data.ptr, element_strides(array)

    def empty(self, shape: Shape, dtype: str, device: Device) -> Any:
        if getDevice() == device:  # `on` would cost a fifth of a launch
            return _new(ndarray, shape, _dtype(dtype))
        with cupy.cuda.Device(device):
            return ndarray(shape, _dtype(dtype))

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        with on(device):
            if not any(np.float64(value).tobytes()):  # all bits clear: a memset, with no copy from the host
                return cupy.zeros(shape, dtypes.to_numpy(dtype))
            return cupy.asarray(np.full(shape, value, dtypes.to_numpy(dtype)))

    def copy_into(self, target: Any, source: Any) -> None:
        with on(target.data.device_id):
            cupy.copyto(target, source)

    def reshape(self, array: Any, shape: Shape) -> Any:
        viewable = array.flags.c_contiguous or _can_view(array, shape)
        return (array if viewable else self.copy(array)).reshape(shape)

    def astype(self, array: Any, dtype: str) -> Any:
        with on(array.data.device_id):
            twin = cupy.ndarray(array.shape, dtypes.to_numpy(dtype))
            cupy.copyto(twin, array, "unsafe")
        return twin

    def concatenate(self, arrays: Sequence[Any], dtype: str) -> Any:
        with on(arrays[0].data.device_id):
            vectors = [self.reshape(array, (array.size,)) for array in arrays]
            return cupy.concatenate(vectors, dtype=dtypes.to_numpy(dtype), casting="unsafe")

    def to_numpy(self, array: Any) -> np.ndarray:
        with on(array.data.device_id):
            return cupy.ascontiguousarray(array).get().reshape(array.shape)

    def from_numpy(self, array: np.ndarray, device: Device) -> Any:
        with on(device):
            return cupy.asarray(np.asarray(array, order="C"))

    def stateful_key(self, draw: Callable[[], Any], arrays: Sequence[Any]) -> Any:
        """A graph's replay repeats every argument, so a captured key lies in memory, where each replay advances it."""
        key = draw()
        if not arrays:
            return key
        device = arrays[0].data.device_id
        stream = cupy.cuda.get_current_stream(device)
        if not (stream.ptr and stream.is_capturing()):
            return key
        with on(device), cupy.cuda.Stream(non_blocking=True) as uncaptured:
            bits = cupy.asarray(np.array([(key.bits - 1) % 2**64], np.uint64).view(np.int64)).reshape(())
            uncaptured.synchronize()
        _captured_keys.append(bits)
        return advance_key.into(bits)(bits)

    def stream(self, device: int) -> int:
        return get_current_stream(device).ptr

    def matmul(self, left: Any, right: Any, out: Any) -> None:
        with on(out.data.device_id):
            # CuPy would round a product of half-precision matrices to half precision.
            cupy.matmul(
                *(x if x.dtype == out.dtype else cupy.ascontiguousarray(x, out.dtype) for x in (left, right)), out
            )

    def sort(self, keys: Any, order: Any, begin: Any, end: Any) -> None:
        with on(keys.data.device_id):
            cupy.copyto(order, cupy.argsort(keys))  # CuPy's sort is stable
            in_order, wanted = cupy.take(keys, order), cupy.arange(begin.size)
            cupy.copyto(begin, cupy.searchsorted(in_order, wanted, "left"))
            cupy.copyto(end, cupy.searchsorted(in_order, wanted, "right"))


ADAPTER = CuPyAdapter()


def fetch(array: Any, source: int, target: int) -> Any:
    """An array of any library on device `source`, as a CuPy array on device `target`. The host is not on the way."""
    with on(source):
        if not isinstance(array, cupy.ndarray):
            array = cupy.from_dlpack(array.detach() if hasattr(array, "detach") else array)
        if source == target:
            return array
        array = cupy.ascontiguousarray(array).reshape(array.shape)
        cupy.cuda.get_current_stream().synchronize()  # the copy is queued on the other device
    with on(target):
        twin = cupy.ndarray(array.shape, array.dtype)
        twin.data.copy_from_device_async(array.data, array.nbytes, cupy.cuda.get_current_stream())
        cupy.cuda.get_current_stream().synchronize()  # `array` may be a temporary, which its pool hands out again
    return twin


def adapter_for(cls: type) -> Adapter | None:
    return ADAPTER if issubclass(cls, cupy.ndarray) else None
