"""A stand-in for NVIDIA's C libraries, on which the real CuPy and PyTorch for CUDA run with no GPU. Linux only.

It serves the driver, the runtime and cuBLAS, and replaces no Python function. It has two devices (sm_90 and sm_80,
or those in STANDIN_DEVICES), streams, events and graph capture. Device memory is host memory, and each launch runs in
the sanitizing simulator from the bytes that were packed for cuLaunchKernel. Work runs when it is queued, so the
stand-in shows which stream was used but not a missing wait between two. It says nothing about a GPU's speed.

The kernels that CuPy compiles at run time are executed from their PTX. Kernels that come as machine code, as
PyTorch's do, are refused: see `precompiled.py`.

The test suite installs it where there is no GPU. To run anything else on it:

    python tests/standin script.py [args]      # or -m module, or -c code
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from standin import native, record
from standin.machine import StandinError
from standin.record import Launch

__all__ = ["Launch", "StandinError", "active", "contexts", "gpu_present", "idle", "install", "python", "recording"]

_PROBE = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
raise SystemExit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or count.value == 0)
"""

_WITH_A_STATIC_RUNTIME = ("cupy_backends/cuda/api/runtime", "cupy/cuda/thrust", "cupy/random/_generator_api")


@functools.cache
def gpu_present() -> bool:
    """Whether a real GPU works. A child process asks, since a real driver, once loaded, would shadow the stand-in."""
    return subprocess.run([sys.executable, "-S", "-c", _PROBE], capture_output=True).returncode == 0


def active() -> bool:
    return hasattr(native, "core")


def install() -> None:
    """Puts the rest of this process on the stand-in, and imports CuPy."""
    if active():
        return
    if "cupy" in sys.modules or "torch" in sys.modules:
        raise StandinError("standin.install() must come before `import cupy` and `import torch`.")
    from standin import cublas_api, driver_api, graph_api, images, precompiled  # noqa: F401  (they register handlers)

    os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB's reductions are machine code
    os.environ["TRITON_LIBCUDA_PATH"] = native.folder.name  # Inductor asks Triton about the device
    site = Path(importlib.util.find_spec("cupy").origin).parent.parent
    header = next(_from_nvidia("*/include/cuda.h")).read_text()
    version = int(re.search(r"#define CUDA_VERSION (\d+)", header)[1])
    native.load_driver(re.findall(r"\bcu[A-Z]\w+", header))
    for module in _WITH_A_STATIC_RUNTIME:
        native.redirect(next(site.glob(f"{module}.*.so")))
    if (site / "cuda/bindings").exists():  # from 14.3, CuPy calls the runtime through this package
        renamed = dict(
            re.findall(r"#define (cuda\w+) (\1_v2)", next(_from_nvidia("*/include/cuda_runtime_api.h")).read_text())
        )
        native.redirect_table(importlib.import_module("cuda.bindings.cyruntime").__pyx_capi__, renamed)
    _replace_cublas(next(site.glob("cupy_backends/cuda/libs/cublas.*.so")), version // 1000)
    images.watch_compiler()

    import cupy

    cupy.cuda.set_allocator(None)  # with no pool, the sanitizer knows each array's exact bounds and lifetime


def _from_nvidia(pattern: str) -> Iterator[Path]:
    for folder in importlib.util.find_spec("nvidia").submodule_search_locations:
        yield from Path(folder).glob(pattern)


def _replace_cublas(binding: Path, major: int) -> None:
    """Whatever links against cuBLAS must find all its functions: CuPy's binding, and beside PyTorch its libraries."""
    names = {name for name in native.symbols(binding, "-D", "--undefined-only") if name.startswith("cublas")}
    if real := next(_from_nvidia(f"*/lib/libcublas.so.{major}"), None):
        names |= {name for name in native.symbols(real, "-D", "--defined-only") if name.isidentifier()}
    else:
        native.load_empty(f"libcublasLt.so.{major}")
    native.load_cublas(major, names)


def contexts() -> set[int]:
    """The devices on which the process has a context."""
    from standin import driver_api

    return driver_api.contexts()


def python(force: bool = False) -> list[str]:
    """The command for a Python child process that has a device: the stand-in if this process does, or if forced."""
    return [sys.executable, str(Path(__file__).parent)] if force or active() else [sys.executable]


def recording() -> contextlib.AbstractContextManager[list[Launch]]:
    """Collects the launches of opgen's kernels inside a `with` block."""
    return record.from_standin() if active() else record.from_binding()


def to_host(array: Any) -> np.ndarray:
    """`array.get()`, whichever device is current."""
    import cupy

    with array.device:
        return cupy.ascontiguousarray(array).get().reshape(array.shape)


@contextlib.contextmanager
def idle() -> Iterator[None]:
    """For timing the host's side of a call: launches and products return at once, and CuPy's memory pool is on."""
    import cupy

    if not active():
        raise StandinError("only the stand-in can idle, and it is not installed")
    flag = ctypes.c_int.in_dll(native.core, "standin_idle")
    flag.value = 1
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    try:
        yield
    finally:
        cupy.cuda.set_allocator(None)
        flag.value = 0
