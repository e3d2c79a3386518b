"""CUDA text in; a cubin, its PTX and each kernel's resource use out. Needs CuPy's NVRTC binding but no GPU."""

import dataclasses
import functools
import json
import re
from typing import Any

from opgen.errors import BackendError, suggest
from opgen.runtime import store, versions

OLDEST_ARCH = 80  # the emitted kernels use bfloat16 conversions and warp reductions that came with Ampere

# Two options shorten a compile and are left out. --Ofast-compile adds instructions and spills, and --split-compile
# changes the machine code, with no promise that it repeats.
FLAGS = (
    "--std=c++17",
    "--fmad=false",  # a recomputed value must match bit for bit, so only the compiler forms fused multiply-adds
    "--ftz=false",
    "--ptxas-options=-v",  # the only report of spills
)

_INSTALL = (
    'Install it with `pip install ".[cuda13]"`, or `pip install ".[cuda12]"` for a CUDA 12 driver. '
    'Without a GPU, the smaller ".[nvrtc]" is enough.'
)


@dataclasses.dataclass(frozen=True)
class KernelResources:
    name: str
    registers: int  # per thread
    spill_bytes: int  # spill stores plus spill loads
    stack_bytes: int
    shared_bytes: int  # static, per block


@dataclasses.dataclass(frozen=True)
class Binary:
    cubin: bytes = dataclasses.field(repr=False)
    kernels: dict[str, KernelResources]
    ptx: str = dataclasses.field(repr=False)  # what the cubin was assembled from


def import_cupy() -> Any:
    """CuPy, imported on first need: the import takes about a second."""
    try:
        import cupy
    except ImportError as error:
        raise BackendError(f"Compiling CUDA needs CuPy, which cannot be imported ({error}). {_INSTALL}") from error
    versions.require("cupy")
    return cupy


def _binding() -> Any:
    # cupy.cuda.compiler is no use here: it asks for a device, and RawKernel forces -ftz=true.
    binding = import_cupy().cuda.nvrtc
    try:
        binding.getVersion()  # the first call loads the library
    except (RuntimeError, OSError, ImportError) as error:
        raise BackendError(f"Compiling CUDA needs NVRTC, which CuPy cannot load. {_INSTALL}\n{error}") from error
    return binding


def architectures() -> tuple[str, ...]:
    """The targets that both opgen and the installed NVRTC support, oldest first."""
    return tuple(f"sm_{number}" for number in sorted(_binding().getSupportedArchs()) if number >= OLDEST_ARCH)


@functools.lru_cache(maxsize=256)
def compile_source(source: str, arch: str, filename: str = "kernel.cu") -> Binary:
    """Compiles `source` for `arch`, such as "sm_90", through the disk cache. `filename` is for error messages."""
    _check_arch(arch)
    binding = _binding()
    version = binding.getVersion()
    flags = [*FLAGS, f"--gpu-architecture={arch}"]
    if version >= (12, 4):
        flags.append("--minimal")  # leaves out the declarations of textures and of the device runtime
    if version >= (12, 9):
        flags.append("--no-cache")  # the resource report comes from ptxas, which a hit in NVRTC's own cache skips
    key = store.digest("cubin and PTX", source, str(version), *flags)
    entry = store.fetch(key, lambda: _serialize(_compile(binding, source, flags, filename)))
    return _deserialize(entry)


def _check_arch(arch: str) -> None:
    valid = architectures()
    if arch in valid:
        return
    numbered = re.fullmatch(r"sm_(\d+)", str(arch))
    if numbered and int(numbered[1]) < OLDEST_ARCH:
        raise BackendError(
            f"{arch} is too old: opgen's kernels need sm_{OLDEST_ARCH} or later. Choose from {', '.join(valid)}."
        )
    major, minor = _binding().getVersion()
    raise BackendError(f"NVRTC {major}.{minor} has no target {arch!r}. {suggest(str(arch), valid, 'targets')}")


def _compile(binding: Any, source: str, flags: list[str], filename: str) -> Binary:
    program = binding.createProgram(source, filename, (), ())
    try:
        binding.compileProgram(program, flags)
        # CuPy takes the image for a C string and cuts its last byte, a zero; nvdisasm refuses the short file.
        cubin = binding.getCUBIN(program) + b"\0"
        return Binary(cubin, _read_resources(binding.getProgramLog(program)), binding.getPTX(program).decode())
    except binding.NVRTCError as error:
        log = binding.getProgramLog(program).rstrip("\0\n")
        raise BackendError(f"NVRTC could not compile {filename} ({error}):\n{log}") from None
    finally:
        binding.destroyProgram(program)


def _read_resources(log: str) -> dict[str, KernelResources]:
    """Reads ptxas's report, in which each kernel's section also covers the functions it calls."""
    kernels = {}
    for section in log.split("Compiling entry function '")[1:]:
        name = section.partition("'")[0]
        (registers,) = _numbers(r"Used (\d+) registers", section)
        kernels[name] = KernelResources(
            name,
            registers,
            spill_bytes=sum(_numbers(r"(\d+) bytes spill", section)),
            stack_bytes=max(_numbers(r"(\d+) bytes (?:stack frame|cumulative stack)", section)),
            shared_bytes=sum(_numbers(r"(\d+) bytes smem", section)),
        )
    return dict(sorted(kernels.items()))


def _numbers(pattern: str, text: str) -> list[int]:
    return [int(number) for number in re.findall(pattern, text)]


def _serialize(binary: Binary) -> bytes:
    header = json.dumps([[dataclasses.astuple(kernel) for kernel in binary.kernels.values()], binary.ptx])
    return header.encode() + b"\n" + binary.cubin


def _deserialize(entry: bytes) -> Binary:
    header, _, cubin = entry.partition(b"\n")
    kernels, ptx = json.loads(header)
    return Binary(cubin, {fields[0]: KernelResources(*fields) for fields in kernels}, ptx)
