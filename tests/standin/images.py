"""What the stand-in needs to know of a module's image: its architecture, its kernels' needs, and how to run them.

A cubin runs as the CUDA text that opgen compiled it from. PTX, which CuPy gives for its own kernels, is executed.
"""

import ctypes
import functools
import re
import struct
from typing import Any, NamedTuple

import ptx
from ptx.parse import parse

from opgen.runtime import simulator
from opgen.runtime.cuda import nvrtc
from standin.machine import StandinError

_HEADER = struct.Struct("<8xB23xQQI2x5H")
_SECTION = struct.Struct("<I20xQQ")  # name, offset, size
_SIZED_RECORD = 4  # EIFMT_SVAL
_PARAMETER_RECORD = 0x17  # EIATTR_KPARAM_INFO
_LARGE_PARAMETER_RECORD = 0x45  # in its place where the parameters take over 4 KB
_RESERVED_SHARED = 1024  # from sm_90, a kernel's section of shared memory begins with the system's own bytes
_TEGRA = (87, 101)

_sources: dict[bytes, str] = {}  # by the cubin without its trailing zeros, or by the PTX


class Parameter(NamedTuple):
    offset: int
    size: int


class Image(NamedTuple):
    architecture: int
    kernels: dict[str, list[Parameter]]
    static_shared: dict[str, int]  # in bytes, of the kernels that have any
    source: str | None  # the CUDA text, if opgen compiled it
    ptx: str | None = None

    def runs_on(self, capability: int) -> bool:
        """PTX runs on any later device. Machine code runs within its generation, unless it is a Tegra chip's."""
        if self.ptx or self.architecture == capability:
            return self.architecture <= capability
        return self.architecture not in _TEGRA and capability // 10 * 10 <= self.architecture < capability

    def load(self) -> simulator.Module:
        return ptx.load(self.ptx) if self.ptx else simulator.load(self.source, checked=True)


def read(address: int) -> Image:
    """As in the driver's interface, an image comes without its length."""
    return _read_cubin(address) if ctypes.string_at(address, 4) == b"\x7fELF" else _read_ptx(ctypes.string_at(address))


def _read_ptx(image: bytes) -> Image:
    text, kernels, shared = image.decode(), {}, {}
    for function in parse(text).functions.values():
        if function.is_kernel:
            shared[function.name] = sum(x.size for x in function.body if getattr(x, "space", None) == "shared")
            kernels[function.name], end = [], 0
            for parameter in function.parameters:
                offset = -(-end // parameter.alignment) * parameter.alignment
                kernels[function.name].append(Parameter(offset, parameter.size))
                end = offset + parameter.size
    return Image(int(re.search(r"\.target sm_(\d+)", text)[1]), kernels, shared, _sources.get(image), text)


def _read_cubin(address: int) -> Image:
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
        raise StandinError("opgen did not compile this cubin, so its source is unknown")
    architecture = (flags >> 8 if abi >= 8 else flags) & 0xFF
    reserved = _RESERVED_SHARED if architecture >= 90 else 0
    return Image(architecture, kernels, {name: max(size - reserved, 0) for name, size in static_shared.items()}, source)


def _parameters(records: bytes) -> list[Parameter]:
    found = []
    while records:
        form, attribute, length = struct.unpack_from("<BBH", records)
        if attribute in (_PARAMETER_RECORD, _LARGE_PARAMETER_RECORD):
            offset, packed = struct.unpack_from("<HI", records, 10)
            found.append(Parameter(offset, packed >> 18 if attribute == _PARAMETER_RECORD else packed & 0xFFFF))
        records = records[4 + length if form == _SIZED_RECORD else 4 :]
    return sorted(found)


def watch_compiler() -> None:
    """Notes the source of each binary that opgen compiles, or reads from its cache. The call itself is unchanged."""
    compile_source = nvrtc.compile_source

    @functools.wraps(compile_source)
    def watched(source: str, *args: Any, **kwargs: Any) -> nvrtc.Binary:
        binary = compile_source(source, *args, **kwargs)
        _sources[binary.cubin.rstrip(b"\0")] = _sources[binary.ptx.encode()] = source
        return binary

    nvrtc.compile_source = watched
