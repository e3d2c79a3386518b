"""Loads a CUDA text on a device and launches its kernels there, through CuPy's driver binding."""

import ctypes
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from opgen.errors import ArgumentError, BackendError, suggest
from opgen.runtime.cuda import devices, nvrtc
from opgen.support import forks

FORMATS = re.compile(r"([PqQiIfd]|\d+s)*")  # the last is a struct of so many bytes
MAX_GRID = 2**31 - 1
MAX_BLOCK = 1024
MAX_PARAMETER_BYTES = 32764  # since CUDA 12.1
_DEFAULT_SHARED = 48 * 1024  # static and dynamic bytes together; a function that needs more must opt in
_MISFITS = (struct.error, OverflowError, TypeError)  # what packing a wrong argument raises


class _Module(NamedTuple):
    handle: Any  # a cupy.cuda.Module, which unloads itself when dropped
    kernels: dict[str, nvrtc.KernelResources]
    opted_in: set[str]  # the kernels that may take all the shared memory that the device has for a block


_Function = tuple[Any, int, int]  # cupy.cuda.driver, the handle and its context; a named tuple unpacks slower


class _Staging(threading.local):
    """Each thread's room for one launch's arguments, which the driver copies before the launch returns.

    `memory` holds the arguments' size, then the arguments, laid out as a C struct. `extra` is the address of the list
    that tells cuLaunchKernel where those two are.
    """

    def __init__(self) -> None:
        buffer_pointer, buffer_size, end = 1, 2, 0  # CU_LAUNCH_PARAM_*
        memory = (ctypes.c_uint64 * (2 + MAX_PARAMETER_BYTES // 8))()
        start = ctypes.addressof(memory)
        self._list = (ctypes.c_void_p * 5)(buffer_pointer, start + 8, buffer_size, start, end)
        self.memory_and_extra = memory, ctypes.addressof(self._list)


_staging = _Staging()
_modules: dict[tuple[str, int], _Module] = {}
_loading = forks.lock()


class Kernel:
    """One `extern "C"` kernel of a CUDA text. `formats` has a `struct` character for each of its parameters.

    Each block gets `shared` bytes of dynamic shared memory.
    """

    def __init__(self, source: str, name: str, formats: str, filename: str = "kernel.cu", shared: int = 0) -> None:
        if not FORMATS.fullmatch(formats):
            raise ArgumentError(f"{name}: formats={formats!r} may hold only P q Q i I f d, and structs such as 16s.")
        if shared < 0:
            raise ArgumentError(f"{name}: shared={shared} is not a number of bytes.")
        self.source, self.name, self.formats, self.filename, self.shared = source, name, formats, filename, shared
        self._size = struct.calcsize(formats)
        if self._size > MAX_PARAMETER_BYTES:
            raise ArgumentError(
                f"{name} has {self._size} bytes of parameters and a launch carries at most {MAX_PARAMETER_BYTES}: "
                "pass fewer arrays in one call."
            )
        self._pack_into = struct.Struct("Q" + formats).pack_into
        self._functions: dict[int, _Function] = {}

    def launch(self, device: int, stream: int, grid: int, block: int, args: Sequence[int | float]) -> None:
        """Queues `grid` blocks of `block` threads on a raw stream handle. The thread's current device is kept."""
        if not (0 < grid <= MAX_GRID and 0 < block <= MAX_BLOCK):
            return self._check_empty(grid, block, args)
        api, function, context = self._functions.get(device) or self._load(device)
        memory, extra = _staging.memory_and_extra
        # Comparing contexts, not device numbers, also covers a new thread, which has a device but no context yet.
        current = api.ctxGetCurrent()
        if current != context:
            api.ctxSetCurrent(context)
        try:
            self._pack_into(memory, 0, self._size, *args)
            api.launchKernel(function, grid, 1, 1, block, 1, 1, self.shared, stream, 0, extra if self._size else 0)
        except (*_MISFITS, api.CUDADriverError) as error:
            self._fail(error, device, stream, args)
        finally:
            if current != context:
                api.ctxSetCurrent(current)

    def _fail(self, error: Exception, device: int, stream: int, args: Sequence[int | float]) -> NoReturn:
        self._check_arguments(args)
        raise BackendError(f"{self.name} failed on device {device}, stream {stream:#x}: {error}") from error

    def _check_empty(self, grid: int, block: int, args: Sequence[int | float]) -> None:
        """Passes only a launch that has no blocks and is otherwise valid."""
        if not 0 < block <= MAX_BLOCK:
            raise ArgumentError(f"{self.name}: a block has 1 to {MAX_BLOCK} threads, not {block}.")
        if grid != 0:
            advice = " Split the input's rows over several calls." if grid > 0 else ""
            raise ArgumentError(f"{self.name}: a grid has 0 to {MAX_GRID} blocks, not {grid}.{advice}")
        self._check_arguments(args)

    def _check_arguments(self, args: Sequence[int | float]) -> None:
        codes = re.findall(r"\d*\D", self.formats)
        if len(args) != len(codes):
            raise ArgumentError(f"{self.name} takes {len(codes)} arguments, not {len(args)}.")
        for index, (code, value) in enumerate(zip(codes, args)):
            try:
                struct.pack(code, value)
            except _MISFITS as error:
                raise ArgumentError(
                    f"{self.name}: argument {index}, {value!r}, does not fit its format {code!r} ({error})."
                ) from None

    def _load(self, device: int) -> _Function:
        with _loading:
            if (self.source, device) not in _modules:
                _modules[self.source, device] = _load_module(self.source, device, self.filename)
            module = _modules[self.source, device]
        if self.name not in module.kernels:
            known = suggest(self.name, module.kernels, "kernels")
            raise BackendError(f'{self.filename} has no extern "C" kernel {self.name!r}. {known}')
        with devices.on(device):  # the driver loads a kernel's code lazily, at this look-up
            handle = module.handle.get_function(self.name).ptr
            self._allow_shared(module, handle, device)
        return self._functions.setdefault(device, (nvrtc.import_cupy().cuda.driver, handle, devices.context(device)))

    def _allow_shared(self, module: _Module, handle: int, device: int) -> None:
        """Opts in to the device's whole limit, which serves every size. This touches no stream, and so no capture."""
        static = module.kernels[self.name].shared_bytes
        if static + self.shared <= _DEFAULT_SHARED:
            return
        cuda = nvrtc.import_cupy().cuda
        most = cuda.runtime.deviceGetAttribute(cuda.runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, device)
        if static + self.shared > most:
            raise BackendError(
                f"{self.name} needs {static + self.shared} bytes of shared memory for a block, and device {device} "
                f"has only {most}. Run it on a GPU that has more."
            )
        with _loading:
            if self.name not in module.opted_in:
                attribute = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(handle, attribute, most - static)
                module.opted_in.add(self.name)


def _load_module(source: str, device: int, filename: str) -> _Module:
    cuda = nvrtc.import_cupy().cuda
    arch = devices.architecture(device)
    binary = nvrtc.compile_source(source, arch, filename)
    # Machine code runs within its own generation only. For a later one, the driver compiles the PTX.
    same_generation = int(arch.removeprefix("sm_")) // 10 == devices.capability(device) // 10
    handle = cuda.Module()
    try:
        with devices.on(device):
            handle.load(binary.cubin if same_generation else binary.ptx.encode())
    except cuda.driver.CUDADriverError as error:
        raise BackendError(
            f"Device {device} refused {filename}, compiled for {arch}: {error}. "
            "If the driver is older than NVRTC, update it or install the extra that matches it (cuda12 or cuda13)."
        ) from error
    return _Module(handle, binary.kernels, set())
