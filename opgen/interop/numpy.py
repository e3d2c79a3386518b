"""NumPy arrays and scalars, with bfloat16 through ml_dtypes."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from opgen.ir import dtypes
from opgen.runtime import changes
from opgen.runtime.arrays import Adapter, Changed, Device, Shape


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def element_strides(array: Any) -> Shape | None:
    size = array.itemsize
    return None if any(stride % size for stride in array.strides) else tuple([s // size for s in array.strides])


class NumPyAdapter(Adapter):
    name = "NumPy"

    def describe(self, array: Any) -> tuple[str, Shape, Device]:
        return dtype_name(array.dtype), array.shape, None

    def memory(self, array: Any) -> tuple[int, Shape | None]:
        if not isinstance(array, np.ndarray):  # a NumPy scalar lends out only a copy of its value
            return 0, None
        return array.ctypes.data, element_strides(array)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def layout(self, array: Any) -> Hashable | None:
        return (array.dtype, array.shape, array.strides) if isinstance(array, np.ndarray) else None

    def empty(self, shape: Shape, dtype: str, device: Device) -> Any:
        return np.empty(shape, dtypes.to_numpy(dtype))

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        return np.full(shape, value, dtypes.to_numpy(dtype))

    def copy_into(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def reshape(self, array: Any, shape: Shape) -> Any:
        return np.asarray(array).reshape(shape)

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
