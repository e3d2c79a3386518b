"""NumPy arrays and scalars, with bfloat16 and float8 through ml_dtypes."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.runtime import changes
from opgen.runtime.arrays import Adapter, Changed, Device, Shape, view_at


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def element_strides(array: Any) -> Shape | None:
    size = array.itemsize
    return None if any(stride % size for stride in array.strides) else tuple([s // size for s in array.strides])


# Their elements mean what an ndarray's do. A matrix differs in its operators alone, and a spec has its own.
_PLAIN = (np.ndarray, np.memmap, np.matrix)
_MEANINGS = ("__array_ufunc__", "__array_function__", "__getitem__", "__add__", "__mul__")


def _check_meaning(array: np.ndarray) -> None:
    """Refuses an array of a subclass that is more than its numbers."""
    cls = type(array)
    if cls.__module__.startswith("jax."):  # JAX's constants and gradients on the host add only a type of its own
        return
    if cls is np.ma.MaskedArray or array is np.ma.masked:
        if np.ma.is_masked(array):
            raise ArgumentError(
                "An array has masked elements, and opgen would compute with the numbers under the mask. Pass "
                "array.filled(value), or pass the mask as an og.Bool tensor and use og.where."
            )
        return
    members = [item for base in cls.__mro__ if base not in (*_PLAIN, object) for item in vars(base).items()]
    extras = [name for name, value in members if name in _MEANINGS or not (name[:1] == "_" or callable(value))]
    if not isinstance(array, np.memmap | np.matrix):
        extras = [*getattr(array, "__dict__", ()), *extras]
    if extras:
        raise ArgumentError(
            f"An array is a {cls.__name__}, a subclass of ndarray with its own {', '.join(extras[:3])}. opgen would "
            "drop what that means, such as a unit or a mask. Pass np.asarray(array) if the bare numbers are meant."
        )


class NumPyAdapter(Adapter):
    name = "NumPy"

    def describe(self, array: Any) -> tuple[str, Shape, Device]:
        if type(array) not in _PLAIN and isinstance(array, np.ndarray):
            _check_meaning(array)
        return dtype_name(array.dtype), array.shape, None

    def memory(self, array: Any) -> tuple[int, Shape | None]:
        if not isinstance(array, np.ndarray):  # a NumPy scalar lends out only a copy of its value
            return 0, None
        return array.ctypes.data, element_strides(array)

    def strides(self, array: Any) -> Shape | None:
        return element_strides(array)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def layout(self, array: Any) -> Hashable | None:
        return (array.dtype, array.shape, array.strides) if type(array) in _PLAIN else None

    def layouts(self, arrays: Sequence[Any]) -> Any:
        return list(map(operator.attrgetter("dtype", "shape", "strides", "flags.writeable"), arrays))

    def empty(self, shape: Shape, dtype: str, device: Device) -> Any:
        return np.empty(shape, dtypes.to_numpy(dtype))

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        return np.full(shape, value, dtypes.to_numpy(dtype))

    def copy_into(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def reshape(self, array: Any, shape: Shape) -> Any:
        return np.asarray(array).reshape(shape)

    def view(self, owner: Any, address: int, shape: Shape, strides: Shape) -> Any:
        return view_at(address, dtype_name(owner.dtype), shape, strides)

    def concatenate(self, arrays: Sequence[Any], dtype: str) -> Any:
        return np.concatenate(list(map(np.asarray, arrays)), None, dtype=dtypes.to_numpy(dtype), casting="unsafe")

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.array(array, order="C")

    def from_numpy(self, array: np.ndarray, device: Device) -> Any:
        return np.array(array, order="C")

    def watch(self, array: Any) -> Changed | None:
        return changes.by_checksum(array) if isinstance(array, np.ndarray) else None


ADAPTER = NumPyAdapter()


def adapter_for(cls: type) -> Adapter | None:
    return ADAPTER if issubclass(cls, np.ndarray | np.generic) and not issubclass(cls, np.flexible) else None
