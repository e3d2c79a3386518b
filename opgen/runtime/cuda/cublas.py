"""Matrix products on a device, for every array library, by calling cuBLAS directly.

The libraries' own products do not serve. PyTorch's takes its precision from a process-wide TF32 switch, and CuPy's
rounds the product of half-precision matrices to half precision.
"""

import ctypes
import dataclasses
import functools
import threading
from collections.abc import Callable
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any, NoReturn

from opgen.errors import BackendError
from opgen.runtime.backends import Gemm, Multiplier
from opgen.runtime.cuda import capture, devices, nvrtc
from opgen.support import forks

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
# By the result's dtype: CUBLAS_COMPUTE_32F, which never uses TF32, or CUBLAS_COMPUTE_64F; and the type of alpha.
_COMPUTE = {"float32": (68, ctypes.c_float), "float64": (70, ctypes.c_double)}
_DEFAULT_ALGORITHM = -1
_SUM_IN_FLOAT32 = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, which matters for half-precision results


@dataclasses.dataclass(slots=True)
class _Handle:
    pointer: c_void_p
    lock: "threading.RLock"  # held from setting the stream until the product is queued
    setting: tuple[int, int] | None = None  # the stream and the workspace that it was last given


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
        _fail(name, status)


def _fail(name: str, status: int) -> NoReturn:
    raise BackendError(f"{name} failed: {_library().cublasGetStatusString(status).decode()}")


@functools.cache
def _handle(device: int) -> _Handle:
    pointer = c_void_p()
    with capture.aside(device):  # creating a handle allocates
        _call("cublasCreate_v2", byref(pointer))
        _call("cublasSetMathMode", pointer, _SUM_IN_FLOAT32)
    return _Handle(pointer, forks.lock())


def workspace_bytes(device: int) -> int:
    """What NVIDIA recommends. One from the caller's allocator is safe on any stream and in a CUDA graph."""
    return (32 if devices.capability(device) >= 90 else 4) << 20


def multiplier(gemm: Gemm, device: int, stream: Callable[[int], int]) -> Multiplier:
    # cuBLAS is column-major, so it reads each matrix as its transpose, and computes result.T = right.T @ left.T.
    a, b, c = gemm.right, gemm.left, gemm.result
    wide = max(*gemm[:4], a.leading, b.leading, c.leading) >= 2**31
    size, name = (c_int64, "cublasGemmStridedBatchedEx_64") if wide else (int, "cublasGemmStridedBatchedEx")
    compute, real = _COMPUTE["float64" if c.dtype == "float64" else "float32"]
    alpha, beta, room = byref(real(1)), byref(real(gemm.accumulate)), c_size_t(workspace_bytes(device))
    head = (int(a.transposed), int(b.transposed), size(gemm.columns), size(gemm.rows), size(gemm.inner), alpha)
    of_a, of_b, of_c = ((_TYPES[x.dtype], size(x.leading), c_int64(x.batch_stride)) for x in (a, b, c))
    tail = (size(gemm.batch), compute, _DEFAULT_ALGORITHM)
    # The arguments are packed once. A product changes only these addresses, under the handle's lock.
    handle, at_a, at_b, at_c = _handle(device), c_void_p(), c_void_p(), c_void_p()
    arguments = (handle.pointer, *head, at_a, *of_a, at_b, *of_b, beta, at_c, *of_c, *tail)
    function, api, context = getattr(_library(), name), nvrtc.import_cupy().cuda.driver, devices.context(device)

    def multiply(left: int, right: int, result: int, workspace: int) -> None:
        if api.ctxGetCurrent() != context:
            with devices.on(device):
                return multiply(left, right, result, workspace)
        with handle.lock:
            if (setting := (stream(device), workspace)) != handle.setting:
                handle.setting = None
                _call("cublasSetStream_v2", handle.pointer, c_void_p(setting[0]))
                _call("cublasSetWorkspace_v2", handle.pointer, c_void_p(workspace), room)
                handle.setting = setting
            at_a.value, at_b.value, at_c.value = right, left, result
            if status := function(*arguments):
                _fail(name, status)

    return multiply
