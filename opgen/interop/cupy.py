"""CuPy arrays."""

import collections
import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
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
from opgen.runtime import changes
from opgen.runtime.arrays import Adapter, Changed, Device, Shape
from opgen.runtime.cuda import capture, devices

# CuPy has no float8. A record of one byte stands for it, whose field has the dtype's name.
_FLOAT8S = {np.dtype([(name, "uint8")]): name for name in dtypes.FLOAT8S}
_new = ndarray.__new__  # as in NumPy, this does all the work, and `__init__` only takes time


@functools.cache
def to_cupy(dtype: str) -> np.dtype:
    return np.dtype([(dtype, "uint8")]) if dtype in dtypes.FLOAT8S else dtypes.to_numpy(dtype)


@op
def advance_key(bits: Annotated[Int64, ""]) -> Annotated[Int64, ""]:
    return bits + 1


@contextlib.contextmanager
def on(device: Device) -> Iterator[None]:
    """CuPy works on `device` inside. Under capture, what it allocates stays reserved for the graph."""
    assert device is not None
    with devices.on(device):
        recording = capture.current(device, get_current_stream(device).ptr)
        with cupy.cuda.using_allocator(_GraphPool.of(recording).malloc) if recording else contextlib.nullcontext():
            yield


class _GraphPool:
    """The memory of one capture. A replay writes to every block again, so none goes back to the user's allocator.

    Within the capture, a block that is freed serves the next request of its size on its stream.
    """

    def __init__(self) -> None:
        self._allocate = cupy.cuda.get_allocator()
        self._free: dict[tuple[int, int], list[Any]] = collections.defaultdict(list)

    @classmethod
    def of(cls, recording: capture.Capture) -> "_GraphPool":
        return recording.kept.setdefault(cls, cls())

    def malloc(self, size: int) -> Any:
        free = self._free[get_current_stream().ptr, size]
        block = free.pop() if free else self._allocate(size)
        memory = cupy.cuda.UnownedMemory(block.ptr, size, _Lease(block, free), block.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)


@dataclasses.dataclass
class _Lease:
    """The owner of a block while arrays use it."""

    block: Any
    free: list[Any]

    def __del__(self) -> None:
        self.free.append(self.block)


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
        return _FLOAT8S.get(array.dtype) or dtype_name(array.dtype), array.shape, array.data.device_id

    def memory(self, array: Any) -> tuple[int, Shape | None]:
        return array.data.ptr, element_strides(array)

    def strides(self, array: Any) -> Shape | None:
        return element_strides(array)

    def written(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            changes.note_write(self, array, array.data.mem.ptr)

    def watch(self, array: Any) -> Changed | None:
        return changes.by_own_writes(self, array, array.data.mem.ptr)

    def empty(self, shape: Shape, dtype: str, device: Device) -> Any:
        stream = get_current_stream()
        if getDevice() == device and not (stream.ptr and stream.is_capturing()):  # `on` costs as much as a launch
            return _new(ndarray, shape, to_cupy(dtype))
        with on(device):
            return ndarray(shape, to_cupy(dtype))

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        with on(device):
            if not any(np.float64(value).tobytes()):  # all bits clear: a memset, with no kernel to compile
                return cupy.zeros(shape, to_cupy(dtype))
            return cupy.full(shape, to_cupy(dtype).type(value), to_cupy(dtype))

    def copy_into(self, target: Any, source: Any) -> None:
        if target.dtype == source.dtype and target.dtype in _FLOAT8S:
            target, source = target.view("uint8"), source.view("uint8")
        with on(target.data.device_id):
            cupy.copyto(target, source, "unsafe")

    def reshape(self, array: Any, shape: Shape) -> Any:
        viewable = array.flags.c_contiguous or _can_view(array, shape)
        return (array if viewable else self.copy(array)).reshape(shape)

    def view(self, owner: Any, address: int, shape: Shape, strides: Shape) -> Any:
        start = owner.data + (address - owner.data.ptr)
        return ndarray(shape, owner.dtype, start, tuple(stride * owner.itemsize for stride in strides))

    def astype(self, array: Any, dtype: str) -> Any:
        twin = self.empty(array.shape, dtype, array.data.device_id)
        self.copy_into(twin, array)
        return twin

    def concatenate(self, arrays: Sequence[Any], dtype: str) -> Any:
        with on(arrays[0].data.device_id):
            vectors = [self.reshape(array, (array.size,)) for array in arrays]
            return cupy.concatenate(vectors, dtype=dtypes.to_numpy(dtype), casting="unsafe")

    def to_numpy(self, array: Any) -> np.ndarray:
        with on(array.data.device_id):
            if array.dtype in _FLOAT8S:
                return self.to_numpy(array.view("uint8")).view(dtypes.to_numpy(_FLOAT8S[array.dtype]))
            return cupy.ascontiguousarray(array).get().reshape(array.shape)

    def from_numpy(self, array: np.ndarray, device: Device) -> Any:
        with on(device):
            array = np.asarray(array, order="C")
            return cupy.asarray(array.view(to_cupy(array.dtype.name)) if array.dtype.name in dtypes.FLOAT8S else array)

    def stateful_key(self, draw: Callable[[], Any], arrays: Sequence[Any]) -> Any:
        """A graph's replay repeats every argument, so a captured key lies in memory, where each replay advances it."""
        key = draw()
        if not arrays:
            return key
        device = arrays[0].data.device_id
        recording = capture.current(device, self.stream(device))
        if recording is None:
            return key
        with capture.aside(device) as stream, self.using_stream(device, stream):
            bits = self.from_numpy(np.array((key.bits - 1) % 2**64, np.uint64).view(np.int64), device)
        recording.keep(bits)
        return advance_key.into(bits)(bits)

    def stream(self, device: int) -> int:
        return get_current_stream(device).ptr

    @contextlib.contextmanager
    def using_stream(self, device: int, stream: int) -> Iterator[None]:
        previous = get_current_stream(device)  # leaving a `with` block would forget one that `use` had chosen
        cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, stream))).use()
        try:
            yield
        finally:
            previous.use()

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
