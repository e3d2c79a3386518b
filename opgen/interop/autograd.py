"""Import this before HIPS autograd is used on CuPy arrays. NumPy arrays need no import, and behave as before.

It makes CuPy arrays a vector space that stays on its device, and mends the parts of autograd's own `flatten` and
optimizers that assume NumPy.
"""

import importlib.util
import types
from collections.abc import Callable
from typing import Annotated, Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import SparseObject, VSpace, defjvp, defjvp_argnum, defvjp, defvjp_argnum, primitive, vspace
from autograd.misc import optimizers
from autograd.numpy import numpy_jvps, numpy_vjps, numpy_wrapper
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.numpy.numpy_vspaces import ArrayVSpace
from autograd.tracer import getval

import opgen as og
from opgen.ir import dtypes
from opgen.runtime.arrays import adapter_of
from opgen.runtime.cuda import devices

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


@primitive
def _concatenate_on_device(axis: int, *arrays: Any) -> Any:
    """autograd's `flatten` gives NumPy arrays for Python numbers and for empty containers."""
    with devices.on(next(array.device.id for array in arrays if isinstance(array, cupy.ndarray))):
        return cupy.concatenate(list(map(cupy.asarray, arrays)), axis)


def _concatenate(axis: int, *arrays: Any) -> Any:
    """autograd's own ends in `.view(numpy.ndarray)`, where CuPy takes the class for a dtype."""
    on_device = any(isinstance(getval(array), cupy.ndarray) for array in arrays)
    return (_concatenate_on_device if on_device else anp.concatenate_args)(axis, *arrays)


@primitive
def _untake_on_device(cotangent: Any, index: Any, space: _DeviceVSpace) -> SparseObject:
    def add_into(total: Any) -> Any:
        cupy.add.at(total, index, cotangent)
        return total

    return SparseObject(space, add_into)


def _undo_index(result: Any, array: Any, index: Any) -> Callable[[Any], Any]:
    """autograd's own calls `numpy.add.at`, which CuPy does not take over."""
    space = vspace(array)
    untake = _untake_on_device if isinstance(space, _DeviceVSpace) else numpy_vjps.untake
    return lambda cotangent: untake(cotangent, index, space)


def _undo_reshape(array: Any, order: str | None) -> Callable[[Any], Any]:
    """autograd's own passes on `order=None`, which CuPy refuses."""
    return lambda cotangent: anp.reshape(cotangent, anp.shape(array), order=order or "C")


if importlib.util.find_spec("cupy"):
    import cupy

    ArrayBox.register(cupy.ndarray)
    VSpace.register(cupy.ndarray, _DeviceVSpace)
    defvjp(anp.reshape, lambda result, array, shape, order=None: _undo_reshape(array, order))
    defvjp(anp.ravel, lambda result, array, order=None: _undo_reshape(array, order))
    defvjp(ArrayBox.__getitem__, _undo_index)
    defvjp(_untake_on_device, lambda result, cotangent, index, space: lambda outer: outer[index])
    defjvp(_untake_on_device, "same")
    defvjp_argnum(_concatenate_on_device, numpy_vjps.grad_concatenate_args)
    defjvp_argnum(_concatenate_on_device, numpy_jvps.fwd_grad_concatenate_args)
    numpy_wrapper.concatenate_args = _concatenate
    # autograd's optimizers start their moments as NumPy vectors, which CuPy refuses. A scalar gives the same results.
    _moments = {"zeros": lambda size: np.float64(0), "ones": lambda size: np.float64(1)}
    optimizers.np = types.SimpleNamespace(**vars(anp) | _moments)
