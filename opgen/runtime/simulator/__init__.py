"""Runs a .cu text on the CPU: compiled as C++ against `templates/sim`, with a fiber for each CUDA thread."""

import ctypes
import dataclasses
import functools
import importlib.resources
import os
import struct
import sys
from collections.abc import Mapping, Sequence

from opgen.errors import ArgumentError, BackendError, CheckError, OpgenError, suggest
from opgen.runtime.arrays import Region as Buffer
from opgen.runtime.simulator import host_compiler, translation
from opgen.runtime.simulator.translation import Definition

_MOST_BLOCKS = 2**31 - 1
_MOST_SHARED = 99 * 1024  # as in worker.h
_WARP_SIZE = 32
_MOST_MODULES = 2048  # each takes about five of the 65,530 mappings that Linux allows a process

_RUNTIME_FLAGS = ("-O2", "-pthread", "-U_FORTIFY_SOURCE")  # a fortified _longjmp refuses to change stacks
_INEXACT = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow")
_KERNEL_FLAGS = (
    # Where the compiler knows an argument, it would round the result otherwise than the C library does.
    *(f"-fno-builtin-{name}{suffix}" for name in _INEXACT for suffix in ("", "f")),
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables",
    "-Wframe-larger-than=131072",  # a fiber's stack has about 220 KB, and no guard page
    "-Werror=frame-larger-than=131072",
)
_SPEED_FLAGS = ("-O2", "-ftree-vectorize", "-finline-limit=1000")  # a loop that calls a twin is not vectorized
# Leaving out the C++ library saves the linker most of its time.
_LINK_FLAGS = () if sys.platform == "darwin" else ("-nostdlib", "-lm", "-lc", "-lgcc")


@dataclasses.dataclass(frozen=True)
class Traffic:
    """What one launch asked of memory: global, but for the last. The first three count whole 32-byte sectors."""

    bytes_read: int
    bytes_written: int
    bytes_moved: int  # their sum
    requests: int  # loads and stores, counted once per warp
    request_sectors: int  # the sectors that each request touches, summed
    bytes_by_width: Mapping[int, int]  # the bytes that threads load and store, by the size of the access
    bank_conflicts: int = 0  # the extra turns that requests to shared memory take


# These mirror abi.h and launch.h.
class _Export(ctypes.Structure):
    _fields_ = (("run", ctypes.c_void_p), ("formats", ctypes.c_char_p), ("sizes", ctypes.POINTER(ctypes.c_uint)))


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_size_t),
        ("size", ctypes.c_ulonglong),
        ("writable", ctypes.c_bool),
        ("must_write", ctypes.c_bool),
    )


class _Traffic(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_ulonglong) for name in ("bytes_read", "bytes_written", "requests", "request_sectors")),
        ("bank_conflicts", ctypes.c_ulonglong),
        ("bytes_by_width", ctypes.c_ulonglong * 8),
    )


class _Fault(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("line", "other_line", "block", "thread")),
        ("out_of_memory", ctypes.c_bool),
        ("text", ctypes.c_char * 512),
    )


def available() -> bool:
    """Whether there is a C++ compiler to build kernels with."""
    return host_compiler.find() is not None


def load(source: str, *, checked: bool = False, filename: str = "kernel.cu") -> "Module":
    """Compiles a .cu text, or recalls it. Only a `checked` module can be sanitized. Messages cite `filename`."""
    return _load(host_compiler.require(), source, checked, filename)


class Module:
    """A compiled .cu text. A subclass may build its kernels from another language."""

    whole_warps = True  # whether a block must be made of them

    def __init__(self, compiler: host_compiler.Compiler, source: str, checked: bool, filename: str) -> None:
        self.source, self.checked, self.filename = source, checked, filename
        self._runtime = _runtime(compiler)
        self._definitions, self._library = self._build(compiler)
        self._kernels: dict[str, Kernel] = {}

    def _build(self, compiler: host_compiler.Compiler) -> tuple[dict[str, Definition], ctypes.CDLL]:
        code, definitions = translation.translate(self.source, checked=self.checked)
        exports = "".join(f"\nSIMT_EXPORT({name})" for name in definitions)
        # -Og builds sooner, which matters more than speed on the small inputs of a check.
        flags = ("-include", "kernel.h", *(("-Og", "-DSIMT_CHECKED") if self.checked else _SPEED_FLAGS))
        return definitions, build(compiler, f"{code}\n{exports}\n", flags, self.filename, {})

    def kernel(self, name: str) -> "Kernel":
        """One of the text's `extern "C" __global__` functions."""
        if name not in self._kernels:
            if name not in self._definitions:
                known = suggest(name, self._definitions, "kernels")
                raise ArgumentError(f'{self.filename} has no extern "C" __global__ function {name!r}. {known}')
            self._kernels[name] = Kernel(self, name)
        return self._kernels[name]

    def _quote(self, line: int) -> str:
        return "".join(f"\n    {text.strip()}" for text in translation.numbered(self.source).get(line, ()))


class Kernel:
    """A kernel to launch. `formats` has a `struct` character for each parameter, and `sizes` their sizes in bytes.

    A struct that is passed by value has the format `s`, and takes its bytes as the argument.
    """

    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        self._definition = module._definitions[name]
        export = _Export.in_dll(module._library, f"simt_export_{name}")
        self._export = ctypes.addressof(export)
        self.formats: str = export.formats.decode()
        self.sizes: tuple[int, ...] = tuple(export.sizes[: len(self.formats)])
        self._codes = [{"P": "Q", "s": f"{size}s"}.get(code, code) for code, size in zip(self.formats, self.sizes)]
        self._packer = struct.Struct("=" + "".join(self._codes))

    def launch(self, grid: int, block: int, args: Sequence[int | float | bytes], shared: int = 0) -> None:
        """Runs `grid` blocks of `block` threads and `shared` bytes of dynamic shared memory. Pointers are addresses."""
        self._run(grid, block, shared, self._pack(args))

    def launch_packed(
        self, grid: int, block: int, args: Sequence[bytes], buffers: Sequence[Buffer] | None = None, shared: int = 0
    ) -> None:
        """Takes each argument as the bytes that a driver would get. With `buffers`, the launch is checked."""
        self._check_count(args)
        for position, argument in enumerate(args):
            self._check_size(position, argument)
        if buffers is None:
            self._run(grid, block, shared, b"".join(args))
        else:
            self._run_checked(grid, block, shared, b"".join(args), buffers, None)

    def launch_checked(
        self,
        grid: int,
        block: int,
        args: Sequence[int | float | bytes],
        buffers: Sequence[Buffer],
        shared: int = 0,
        *,
        profile: bool = False,
    ) -> Traffic | None:
        """Runs under the sanitizer, which raises `CheckError` at the first fault. With `profile`, counts traffic."""
        counts = _Traffic() if profile else None
        self._run_checked(grid, block, shared, self._pack(args), buffers, counts)
        if counts is None:
            return None
        return Traffic(
            bytes_read=counts.bytes_read,
            bytes_written=counts.bytes_written,
            bytes_moved=counts.bytes_read + counts.bytes_written,
            requests=counts.requests,
            request_sectors=counts.request_sectors,
            bytes_by_width={1 << power: total for power, total in enumerate(counts.bytes_by_width) if total},
            bank_conflicts=counts.bank_conflicts,
        )

    def _run(self, grid: int, block: int, shared: int, packed: bytes) -> None:
        self._check_geometry(grid, block, shared)
        fault = _Fault()
        if not self.module._runtime.simt_launch(self._export, packed, grid, block, shared, _cores(), fault):
            raise self._error(fault)

    def _run_checked(
        self, grid: int, block: int, shared: int, packed: bytes, buffers: Sequence[Buffer], counts: _Traffic | None
    ) -> None:
        if not self.module.checked:
            raise ArgumentError(f"{self.name} was compiled without checks. Load its text with checked=True.")
        self._check_geometry(grid, block, shared)
        for buffer in buffers:
            if not 0 <= buffer.address <= buffer.address + buffer.nbytes < 2**64:
                raise ArgumentError(f"{buffer} is not a range of memory. Give its lowest address and its size.")
        names = [buffer.name.encode() for buffer in buffers]
        rows = [_Buffer(name, b.address, b.nbytes, b.writable, b.must_write) for name, b in zip(names, buffers)]
        table, fault = (_Buffer * len(rows))(*rows), _Fault()
        launch = self.module._runtime.simt_launch_checked
        if not launch(self._export, packed, grid, block, shared, table, len(rows), counts, fault):
            raise self._error(fault)

    def _pack(self, args: Sequence[int | float | bytes]) -> bytes:
        if "s" not in self.formats:
            try:
                return self._packer.pack(*args)
            except (struct.error, OverflowError):
                pass  # one at a time, to name the argument
        self._check_count(args)
        return b"".join(self._pack_one(position, argument) for position, argument in enumerate(args))

    def _pack_one(self, position: int, argument: int | float | bytes) -> bytes:
        code = self.formats[position]
        if code == "s" and isinstance(argument, bytes | bytearray):
            self._check_size(position, argument)
        try:
            if code == "f" and isinstance(argument, int | float):
                return bytes(ctypes.c_float(argument))  # overflows to infinity, as in C, where `struct` would refuse
            return struct.pack("=" + self._codes[position], argument)
        except (struct.error, OverflowError) as error:
            raise ArgumentError(
                f"Argument {position} of {self.name} has the format {code!r}, which cannot hold {argument!r}: {error}."
            ) from None

    def _check_count(self, args: Sequence[object]) -> None:
        if len(args) != len(self.formats):
            raise ArgumentError(f"{self.name} takes {len(self.formats)} arguments ({self.formats}), not {len(args)}.")

    def _check_size(self, position: int, argument: bytes | bytearray) -> None:
        if len(argument) != self.sizes[position]:
            raise ArgumentError(
                f"Argument {position} of {self.name} has the format {self.formats[position]!r} and takes "
                f"{self.sizes[position]} bytes, not {len(argument)}."
            )

    def _check_geometry(self, grid: int, block: int, shared: int) -> None:
        if not 1 <= grid <= _MOST_BLOCKS:
            raise ArgumentError(f"The grid of {self.name} must have 1 to {_MOST_BLOCKS} blocks, not {grid}.")
        most = self._definition.most_threads
        if not 0 < block <= most or (self.module.whole_warps and block % _WARP_SIZE):
            allowed = f"a multiple of 32 threads up to {most}" if self.module.whole_warps else f"1 to {most} threads"
            raise ArgumentError(f"A block of {self.name} must have {allowed}, not {block}.")
        if not 0 <= shared <= _MOST_SHARED:
            raise ArgumentError(
                f"A block of {self.name} must have 0 to {_MOST_SHARED} bytes of dynamic shared memory, not {shared}."
            )

    def _error(self, fault: _Fault) -> OpgenError:
        module, text = self.module, fault.text.decode(errors="replace")
        if fault.out_of_memory:
            return BackendError(f"The simulator {text}. Raise the limit on virtual memory (`ulimit -v`).")
        line = fault.line or self._definition.line
        who = f", block {fault.block}, thread {fault.thread}" if fault.block >= 0 else ""
        message = f"{module.filename}:{line}: in {self.name}{who}: {text}{module._quote(line)}"
        if fault.other_line:
            message += f"\n{module.filename}:{fault.other_line}: the other thread:{module._quote(fault.other_line)}"
        return CheckError(message)


_load = functools.lru_cache(maxsize=_MOST_MODULES)(Module)


@functools.cache
def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _sources() -> dict[str, str]:
    folder = importlib.resources.files("opgen.templates") / "sim"
    names = sorted(file.name for file in folder.iterdir() if file.name.endswith((".h", ".cpp")))
    return {name: (folder / name).read_text(encoding="utf-8") for name in names}


@functools.cache
def _runtime(compiler: host_compiler.Compiler) -> ctypes.CDLL:
    library = host_compiler.build(compiler, _sources(), (*_RUNTIME_FLAGS, "runtime.cpp"), "the simulator's runtime")
    launch = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_uint)
    checks = (ctypes.POINTER(_Buffer), ctypes.c_uint, ctypes.POINTER(_Traffic))
    library.simt_launch.argtypes = (*launch, ctypes.c_uint, ctypes.POINTER(_Fault))
    library.simt_launch_checked.argtypes = (*launch, *checks, ctypes.POINTER(_Fault))
    for function in (library.simt_launch, library.simt_launch_checked, library.simt_has_avx2_and_fma):
        function.restype = ctypes.c_bool
    return library


def build(
    compiler: host_compiler.Compiler, code: str, options: Sequence[str], filename: str, headers: Mapping[str, str]
) -> ctypes.CDLL:
    """Compiles C++ that exports kernels. It may include the simulator's headers and these `headers`."""
    files = {**_sources(), **headers, "kernel.cu.cpp": code}
    flags = [*_KERNEL_FLAGS, *options]
    if _runtime(compiler).simt_has_avx2_and_fma():
        flags += ["-mavx2", "-mfma"]
    try:
        return host_compiler.build(compiler, files, (*flags, "kernel.cu.cpp", *_LINK_FLAGS), filename)
    except BackendError as error:  # the real name stays out of the text, and so out of the cache's key
        raise BackendError(str(error).replace("kernel.cu.cpp", filename)) from None
