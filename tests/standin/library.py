"""NumPy in place of the few CuPy functions that opgen needs and that rest on cuBLAS or on CuPy's own kernels."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numpy.lib.stride_tricks import as_strided

from standin import machine
from standin.machine import StandinError


def replace_functions() -> None:
    cupy.matmul, cupy.copyto, cupy.ascontiguousarray = matmul, copyto, ascontiguousarray
    cupy.asarray = functools.partial(asarray, cupy.asarray)
    for name in ("argsort", "take", "arange", "searchsorted", "concatenate"):
        setattr(cupy, name, _on_host(name))
    # Kernels that come compiled into CuPy never reach the stand-in, and CuPy does not notice that they did not run.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    cupy.random.default_rng = cupy.random.Generator = machine.refuse_cupy_kernel


def host_view(array: Any) -> np.ndarray:
    """A NumPy array on the very memory of a stand-in array."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    machine.require_live(array.data.ptr + low, high - low + array.itemsize)
    first = np.frombuffer((ctypes.c_char * array.itemsize).from_address(array.data.ptr), f"V{array.itemsize}")
    return as_strided(first, array.shape, array.strides).view(array.dtype)


def matmul(a: Any, b: Any, out: Any = None) -> Any:
    if a.dtype != b.dtype or a.dtype not in (np.float32, np.float64) or min(a.ndim, b.ndim) < 2:
        raise StandinError("the stand-in multiplies only matrices, or batches of them, both float32 or both float64")
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not fit")
    if out is None:
        out = cupy.empty((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)
    _submit(np.matmul, a, b, out)
    return out


def copyto(dst: Any, src: Any, casting: Any = "same_kind") -> None:
    _submit(lambda target, source: np.copyto(target, source, casting), dst, src)


def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    dtype = a.dtype if dtype is None else np.dtype(dtype)
    if a.flags.c_contiguous and a.dtype == dtype:
        return a if a.ndim else a.reshape(1)
    out = cupy.empty(a.shape or (1,), dtype)
    copyto(out, a, "unsafe")
    return out


def asarray(original: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy sends a 0-d array with a kernel of its own, which a graph can capture, and any other with a copy."""
    if not isinstance(a, np.ndarray | np.generic | int | float) or np.ndim(a):
        return original(a, *args, **kwargs)
    value = np.array(a, args[0] if args else kwargs.get("dtype"))
    out = cupy.empty((), value.dtype)
    _submit(lambda target: np.copyto(target, value), out)
    return out


def _on_host(name: str) -> Callable[..., Any]:
    """NumPy's function of that name, between device arrays. It runs at once, so a graph cannot capture it."""

    def viewed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [viewed(item) for item in value]
        return host_view(value) if isinstance(value, cupy.ndarray) else value

    def call(*args: Any, **kwargs: Any) -> Any:
        stable = {"kind": "stable"} if name == "argsort" else {}
        return cupy.asarray(getattr(np, name)(*map(viewed, args), **stable, **kwargs))

    return call


def _submit(function: Callable[..., object], *arrays: Any) -> None:
    """Queues `function` of the arrays' host views on CuPy's current stream, where CuPy would queue a kernel."""
    device = cupy.cuda.runtime.getDevice()
    for array in arrays:
        if not isinstance(array, cupy.ndarray):
            raise TypeError(f"the stand-in expects a cupy.ndarray here, not {type(array).__name__}")
        if array.device.id != device:
            raise StandinError(f"an array is on device {array.device.id}, but device {device} is current")

    def work() -> None:
        with np.errstate(all="ignore"):
            function(*map(host_view, arrays))

    machine.submit(cupy.cuda.get_current_stream().ptr, work)
