"""Import this before `autograd.grad` is called on CuPy arrays: it makes them a vector space that stays on its device.

NumPy arrays need no import.
"""

import importlib.util
from typing import Annotated, Any

from autograd.extend import VSpace
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace

import opgen as og
from opgen.ir import dtypes
from opgen.runtime.arrays import adapter_of

__all__: list[str] = []

_Vector = Annotated[og.Float, "..."]


@og.op
def _add(x: _Vector, y: _Vector) -> _Vector:
    return x + y


@og.op
def _scale(x: _Vector, factor: float) -> _Vector:
    return x * factor


@og.op
def _inner(x: _Vector, y: _Vector) -> Annotated[og.WideFloat, ""]:
    return og.sum(x * y, ...)


class _DeviceVSpace(ArrayVSpace):
    """autograd compares two spaces by their attributes, so the device is one."""

    def __init__(self, value: Any) -> None:
        self.adapter = adapter_of(value)
        assert self.adapter
        self.shape, self.dtype, self.device = value.shape, value.dtype, self.adapter.describe(value)[2]

    def _full(self, value: float) -> Any:
        assert self.adapter
        return self.adapter.full(self.shape, value, self.dtype.name, self.device)

    def _moved(self, array: Any) -> Any:
        assert self.adapter
        return self.adapter.from_numpy(array, self.device)

    def zeros(self) -> Any:
        return self._full(0)

    def ones(self) -> Any:
        return self._full(1)

    def standard_basis(self) -> Any:
        return map(self._moved, super().standard_basis())

    def randn(self) -> Any:
        return self._moved(super().randn())

    def _add(self, x: Any, y: Any) -> Any:
        return _add(x, y) if dtypes.is_float(x.dtype.name) else x + y

    _mut_add = _add

    def _scalar_mul(self, x: Any, factor: Any) -> Any:
        return _scale(x, factor)

    def _inner_prod(self, x: Any, y: Any) -> Any:
        return _inner(x, y)


if importlib.util.find_spec("cupy"):
    import cupy

    ArrayBox.register(cupy.ndarray)
    VSpace.register(cupy.ndarray, _DeviceVSpace)
