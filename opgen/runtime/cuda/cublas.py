"""Matrix products on a device, for every array library, by calling cuBLAS directly.

The libraries' own products do not serve. PyTorch's takes its precision from a process-wide TF32 switch, and CuPy's
rounds the product of half-precision matrices to half precision.
"""

import ctypes
import functools
import threading
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from opgen.errors import BackendError
from opgen.runtime.arrays import Adapter
from opgen.runtime.cuda import capture, devices
from opgen.support import forks

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
# By the result's dtype: CUBLAS_COMPUTE_32F, which never uses TF32, or CUBLAS_COMPUTE_64F; and the type of alpha.
_COMPUTE = {"float32": (68, ctypes.c_float), "float64": (70, ctypes.c_double)}
_DEFAULT_ALGORITHM = -1


class _Handle(NamedTuple):
    pointer: c_void_p
    lock: "threading.RLock"  # held from setting the stream until the product is queued
    workspace_bytes: int


class _Matrices(NamedTuple):
    """A batch of matrices whose rows, or if `transposed` whose columns, are contiguous and `leading` apart."""

    array: Any
    address: int
    transposed: bool
    leading: int
    batch_stride: int


@functools.cache
def _library() -> ctypes.CDLL:
    """The cuBLAS that the process has loaded, such as PyTorch's, or else the installed one."""
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise BackendError(
            'A dot on a device needs cuBLAS, which cannot be found. Install it with `pip install ".[cuda13]"`, or '
            '`pip install ".[cuda12]"` for a CUDA 12 driver.'
        ) from error
    library.cublasGetStatusString.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise BackendError(f"{name} failed: {_library().cublasGetStatusString(status).decode()}")


@functools.cache
def _handle(device: int) -> _Handle:
    pointer = c_void_p()
    with capture.aside(device):  # creating a handle allocates
        _call("cublasCreate_v2", byref(pointer))
    megabytes = 32 if devices.capability(device) >= 90 else 4  # what NVIDIA recommends
    return _Handle(pointer, forks.lock(), megabytes << 20)


def _matrices(adapter: Adapter, array: Any, dtype: str) -> _Matrices:
    """`array` where it lies, if cuBLAS can read it as `dtype` there, and else a copy."""
    has, (_, rows, columns), device = adapter.describe(array)
    address, strides = adapter.memory(array)
    if has == dtype and strides is not None and strides[0] >= 0:
        batch_stride, row_stride, column_stride = strides
        if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
            return _Matrices(array, address, False, row_stride if rows > 1 else columns, batch_stride)
        if (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1):
            return _Matrices(array, address, True, column_stride if columns > 1 else rows, batch_stride)
    copy = adapter.empty(tuple(array.shape), dtype, device)
    adapter.copy_into(copy, array)
    return _Matrices(copy, adapter.memory(copy)[0], False, columns, rows * columns)


def matmul(adapter: Adapter, left: Any, right: Any, out: Any) -> None:
    """Fills `out`, which is contiguous float32 or float64, with the products of two batches of matrices."""
    dtype, (batch, rows, columns), device = adapter.describe(out)
    assert device is not None
    inner = left.shape[2]
    if not inner:
        return adapter.copy_into(out, adapter.full((), 0.0, dtype, device))
    given = {adapter.describe(array)[0] for array in (left, right)}
    operand_dtype = given.pop() if dtype == "float32" and given in ({"float16"}, {"bfloat16"}) else dtype
    # cuBLAS is column-major, so it reads each matrix as its transpose, and computes out.T = right.T @ left.T.
    a, b = (_matrices(adapter, array, operand_dtype) for array in (right, left))
    wide = max(batch, rows, columns, inner, a.leading, b.leading) >= 2**31
    size, (compute, real), handle = c_int64 if wide else c_int, _COMPUTE[dtype], _handle(device)
    # A workspace from the caller's allocator is safe on any stream and in a CUDA graph, and keeps results repeatable.
    workspace = adapter.empty((handle.workspace_bytes,), "uint8", device)
    with devices.on(device), handle.lock:
        _call("cublasSetStream_v2", handle.pointer, c_void_p(adapter.stream(device)))
        _call("cublasSetWorkspace_v2", handle.pointer, c_void_p(adapter.address(workspace)), c_size_t(len(workspace)))
        _call(
            "cublasGemmStridedBatchedEx_64" if wide else "cublasGemmStridedBatchedEx",
            *(handle.pointer, int(a.transposed), int(b.transposed), size(columns), size(rows), size(inner)),
            byref(real(1)),
            *(c_void_p(a.address), _TYPES[operand_dtype], size(a.leading), c_int64(a.batch_stride)),
            *(c_void_p(b.address), _TYPES[operand_dtype], size(b.leading), c_int64(b.batch_stride)),
            byref(real(0)),
            *(c_void_p(adapter.address(out)), _TYPES[dtype], size(columns), c_int64(rows * columns)),
            *(size(batch), compute, _DEFAULT_ALGORITHM),
        )
