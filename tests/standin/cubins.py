"""What the stand-in needs to know of a cubin: its architecture, its kernels' needs, and its source."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

from opgen.runtime import nvrtc
from standin.machine import StandinError, refuse_cupy_kernel

_HEADER = struct.Struct("<8xB23xQQI2x5H")
_SECTION = struct.Struct("<I20xQQ")  # name, offset, size
_SIZED_RECORD = 4  # EIFMT_SVAL
_PARAMETER_RECORD = 0x17  # EIATTR_KPARAM_INFO
_LARGE_PARAMETER_RECORD = 0x45  # in its place where the parameters take over 4 KB
_RESERVED_SHARED = 1024  # from sm_90, a kernel's section of shared memory begins with the system's own bytes

_sources: dict[bytes, str] = {}  # keyed without trailing zeros, since CuPy drops one


class Parameter(NamedTuple):
    offset: int
    size: int


class Cubin(NamedTuple):
    architecture: int
    kernels: dict[str, list[Parameter]]
    static_shared: dict[str, int]  # in bytes, of the kernels that have any
    source: str


def read(address: int) -> Cubin:
    """Reads an ELF image that, as in the driver's interface, comes without its length."""
    header = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    abi, segments_at, sections_at, flags, segment_size, segments, section_size, sections, names_index = header
    image = ctypes.string_at(address, max(segments_at + segments * segment_size, sections_at + sections * section_size))
    table = [_SECTION.unpack_from(image, sections_at + index * section_size) for index in range(sections)]
    names = image[table[names_index][1] :]
    kernels, static_shared = {}, {}
    for name_at, offset, size in table:
        name = names[name_at : names.index(0, name_at)].decode()
        if name.startswith(".nv.info."):
            kernels[name.removeprefix(".nv.info.")] = _parameters(image[offset : offset + size])
        elif name.startswith(".nv.shared."):
            static_shared[name.removeprefix(".nv.shared.")] = size
    source = _sources.get(image.rstrip(b"\0"))
    if source is None:
        raise StandinError("this cubin came from neither NVRTC nor opgen's cache, so its source is unknown")
    architecture = (flags >> 8 if abi >= 8 else flags) & 0xFF
    reserved = _RESERVED_SHARED if architecture >= 90 else 0
    return Cubin(architecture, kernels, {name: max(size - reserved, 0) for name, size in static_shared.items()}, source)


def _parameters(records: bytes) -> list[Parameter]:
    found = []
    while records:
        form, attribute, length = struct.unpack_from("<BBH", records)
        if attribute in (_PARAMETER_RECORD, _LARGE_PARAMETER_RECORD):
            offset, packed = struct.unpack_from("<HI", records, 10)
            found.append(Parameter(offset, packed >> 18 if attribute == _PARAMETER_RECORD else packed & 0xFFFF))
        records = records[4 + length if form == _SIZED_RECORD else 4 :]
    return sorted(found)


def watch_compilers(binding: Any) -> None:
    """Notes the source of every cubin that comes from CuPy's NVRTC `binding` or, perhaps from disk, from opgen."""
    create_program, get_cubin, compile_source = binding.createProgram, binding.getCUBIN, nvrtc.compile_source
    programs: dict[int, str] = {}

    def watched_create_program(source: str, *args: Any) -> int:
        if "#include <cupy/" in source:
            refuse_cupy_kernel()
        program = create_program(source, *args)
        programs[program] = source
        return program

    def watched_get_cubin(program: int) -> bytes:
        cubin = get_cubin(program)
        _sources[cubin.rstrip(b"\0")] = programs[program]
        return cubin

    @functools.wraps(compile_source)
    def watched_compile_source(source: str, *args: Any, **kwargs: Any) -> nvrtc.Binary:
        binary = compile_source(source, *args, **kwargs)
        _sources[binary.cubin.rstrip(b"\0")] = source
        return binary

    binding.createProgram, binding.getCUBIN = watched_create_program, watched_get_cubin
    nvrtc.compile_source = watched_compile_source
