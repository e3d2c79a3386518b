"""A stand-in for NVIDIA's driver, on which the real CuPy runs with no GPU. Linux only.

It has two devices (sm_90 and sm_80), streams, events and graph capture. Device memory is host memory, and each launch
runs in the sanitizing simulator from the bytes that were packed for cuLaunchKernel. Work runs when it is queued, so the
stand-in shows which stream was used but not a missing wait between two. It says nothing about a GPU's speed.

CuPy's own kernels (`x + 1`, `x.astype`, `x.copy`) raise `StandinError`. The few functions that opgen needs,
such as `cupy.matmul` and `cupy.copyto`, are served by NumPy: see `library.py`.

The test suite installs it where there is no GPU. To run anything else on it:

    python tests/standin script.py [args]      # or -m module, or -c code
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from standin import record
from standin.machine import StandinError
from standin.record import Launch

__all__ = ["Launch", "StandinError", "active", "gpu_present", "idle", "install", "python", "recording", "to_host"]

_PROBE = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
raise SystemExit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or count.value == 0)
"""

_library: ctypes.CDLL | None = None


@functools.cache
def gpu_present() -> bool:
    """Whether a real GPU works. A child process asks, since a real driver, once loaded, would shadow the stand-in."""
    return subprocess.run([sys.executable, "-S", "-c", _PROBE], capture_output=True).returncode == 0


def active() -> bool:
    return _library is not None


def install() -> None:
    """Puts CuPy on the stand-in for the rest of this process, and imports it."""
    global _library
    if active():
        return
    if "cupy" in sys.modules:
        raise StandinError("standin.install() must come before `import cupy`.")
    from cupy_backends.cuda.api import runtime

    from standin import cubins, driver_api, native, runtime_api

    _library = native.load(runtime, runtime_api.HANDLERS)
    driver_api.connect(_library)

    import cupy

    from standin import library

    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"  # a RawKernel from CuPy's disk cache would arrive without its source
    cubins.watch_compilers(cupy.cuda.nvrtc)
    library.replace_functions()
    cupy.cuda.set_allocator(None)  # with no pool, the sanitizer knows each array's exact bounds and lifetime


def python(force: bool = False) -> list[str]:
    """The command for a Python child process that has a device: the stand-in if this process does, or if forced."""
    return [sys.executable, str(Path(__file__).parent)] if force or active() else [sys.executable]


def recording() -> contextlib.AbstractContextManager[list[Launch]]:
    """Collects the launches made inside a `with` block. On a real GPU it sees opgen's, and not CuPy's own."""
    return record.from_standin() if active() else record.from_binding()


def to_host(array: Any) -> np.ndarray:
    """`array.get()`, also for the strided views for which CuPy would run a kernel of its own."""
    import cupy

    with array.device:
        return cupy.ascontiguousarray(array).get().reshape(array.shape)


@contextlib.contextmanager
def idle() -> Iterator[None]:
    """For timing the host's side of a call: launches return at once, and CuPy's memory pool is on."""
    import cupy

    if _library is None:
        raise StandinError("only the stand-in can idle, and it is not installed")
    flag = ctypes.c_int.in_dll(_library, "standin_idle")
    flag.value = 1
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    try:
        yield
    finally:
        cupy.cuda.set_allocator(None)
        flag.value = 0
