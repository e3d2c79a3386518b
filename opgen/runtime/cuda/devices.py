"""CUDA devices: what to compile for each, and how to work on one without touching another.

`cudaSetDevice` creates the device's context, which takes hundreds of megabytes there. Using it to go back to the
previous device would give every rank of a job a context on GPU 0. So opgen switches between contexts instead.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

from opgen.errors import BackendError
from opgen.runtime.cuda import nvrtc

_MAJOR, _MINOR = 75, 76  # cudaDevAttrComputeCapability*, for which CuPy exports no names


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *args: Any) -> None:
    """Calls a function of the CUDA driver that CuPy does not bind."""
    if status := getattr(_driver(), name)(*args):
        raise BackendError(f"{name} failed: {nvrtc.import_cupy().cuda.driver.CUDADriverError(status)}")


def capability(device: int) -> int:
    """The compute capability as one number, such as 90. This creates no context."""
    runtime = nvrtc.import_cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise BackendError(
            f"No CUDA device can be used ({error}). Install an NVIDIA driver, or pass host arrays to use the simulator."
        ) from error
    if not 0 <= device < count:
        raise BackendError(f"There is no CUDA device {device}: this process sees devices 0 to {count - 1}.")
    return 10 * runtime.deviceGetAttribute(_MAJOR, device) + runtime.deviceGetAttribute(_MINOR, device)


def architecture(device: int) -> str:
    """The target to compile for `device`: its own, or else the newest `sm_X0` below it that NVRTC knows.

    Only the first target of a generation is safe for the others: sm_101, for one, is a Tegra chip.
    """
    own, known = capability(device), nvrtc.architectures()
    candidates = (f"sm_{number}" for number in (own, *range(own // 10 * 10, 0, -10)))
    return next((arch for arch in candidates if arch in known), f"sm_{own}")


@functools.cache
def context(device: int) -> int:
    """The device's primary context, which all libraries share."""
    capability(device)  # refuses an unknown device, and initializes the driver
    handle = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), device)
    return handle.value or 0


@contextlib.contextmanager
def on(device: int) -> Iterator[None]:
    """Makes `device` the thread's current one, for every library. Afterwards the thread has the context that it had."""
    api, wanted = nvrtc.import_cupy().cuda.driver, context(device)
    previous = api.ctxGetCurrent()
    api.ctxSetCurrent(wanted)
    try:
        yield
    finally:
        api.ctxSetCurrent(previous)


def synchronize(device: int) -> None:
    """Waits for the work on all of a device's streams."""
    with on(device):
        nvrtc.import_cupy().cuda.runtime.deviceSynchronize()


@functools.cache
def memory_bytes(device: int) -> int:
    return nvrtc.import_cupy().cuda.runtime.getDeviceProperties(device)["totalGlobalMem"]
