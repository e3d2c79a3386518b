"""The functions of the CUDA runtime that CuPy and PyTorch call. Those left out fail in the real runtime."""

import ctypes
import dataclasses
import struct
import time
from ctypes import POINTER, c_float, c_int, c_size_t, c_uint, c_uint64

from standin import machine, native
from standin.machine import StandinError
from standin.native import serves

Word = c_uint64  # a pointer, a handle or a size
IntOut, WordOut = POINTER(c_int), POINTER(c_uint64)

VERSION = 13000
MEMORY_BYTES = 80 << 30
MULTIPROCESSORS = 132
L2_BYTES = 1 << 20  # small, because benchmarks flush it

_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 1, 2, 3  # cudaMemcpyKind
_DISABLE_TIMING = 2


def current_device() -> int:
    return native.core.standin_device()


# Devices


@serves("cudaGetDeviceCount", "cuDeviceGetCount", context=False)
def _count(count: IntOut) -> None:
    count[0] = len(machine.ARCHITECTURES)


@serves("cudaDriverGetVersion", "cudaRuntimeGetVersion", "cuDriverGetVersion", context=False)
def _version(version: IntOut) -> None:
    version[0] = VERSION


def _capability(device: int) -> tuple[int, int]:
    if not 0 <= device < len(machine.ARCHITECTURES):
        raise StandinError(f"there is no device {device}", status=101)
    return divmod(machine.ARCHITECTURES[device], 10)


@serves("cudaSetDevice", context=False)
def _set_device(device: c_int) -> None:
    _capability(device)
    native.core.standin_set_device(device)


@serves("cudaDeviceGetAttribute", "cuDeviceGetAttribute", context=False)
def _attribute(value: IntOut, attribute: c_int, device: c_int) -> None:
    major, minor = _capability(device)
    known = {1: 1024, 10: 32, 16: MULTIPROCESSORS, 38: L2_BYTES, 75: major, 76: minor, 97: machine.shared_bytes(device)}
    value[0] = known.get(attribute, 0)


def _fill_properties(address: int, device: int, size: int, offsets: tuple[int, ...]) -> None:
    """`offsets` are those of the fields that CUDA 13 moved."""
    memory = (ctypes.c_char * size).from_address(address)
    memory.raw = b"Stand-in (no GPU)".ljust(size, b"\0")
    struct.pack_into("2Q2i", memory, 288, MEMORY_BYTES, 48 * 1024, 65536, 32)  # from totalGlobalMem to warpSize
    struct.pack_into("7i", memory, 320, 1024, 1024, 1024, 64, 2**31 - 1, 65535, 65535)  # the limits of a launch
    struct.pack_into("2i", memory, 360, *_capability(device))
    for offset, value in zip(offsets, (MULTIPROCESSORS, L2_BYTES, 2048, machine.shared_bytes(device)), strict=True):
        struct.pack_into("i", memory, offset, value)


@serves("cudaGetDeviceProperties", context=False)
def _properties(address: Word, device: c_int) -> None:
    _fill_properties(address, device, 1008, (384, 596, 604, 672))


@serves("cudaGetDeviceProperties_v2", context=False)
def _properties_of_cuda_12(address: Word, device: c_int) -> None:
    _fill_properties(address, device, 1032, (388, 616, 624, 696))


@serves("cudaDeviceCanAccessPeer", context=False)
def _can_access_peer(can: IntOut, device: c_int, peer: c_int) -> None:
    can[0] = 0


@serves("cudaDeviceSynchronize", "cuCtxSynchronize")
def _synchronize_device() -> None:
    if any(stream.capture and stream.device == current_device() for stream in list(machine.streams.values())):
        raise StandinError("a device cannot be synchronized while one of its streams is capturing")


# Memory


@serves("cudaMemGetInfo")
def _memory_info(free: WordOut, total: WordOut) -> None:
    free[0], total[0] = MEMORY_BYTES - sum(a.nbytes for a in list(machine.allocations.values())), MEMORY_BYTES


@serves("cudaMalloc")
def _allocate(address: WordOut, nbytes: c_size_t) -> None:
    machine.refuse_during_capture("allocating")
    address[0] = machine.allocate(nbytes, current_device())


@serves("cudaHostAlloc")
def _allocate_pinned(address: WordOut, nbytes: c_size_t, flags: c_uint) -> None:
    machine.refuse_during_capture("allocating")
    address[0] = machine.allocate(nbytes, None)


@serves("cudaFree", "cudaFreeHost")
def _free(address: Word) -> None:
    machine.refuse_during_capture("freeing")
    if address:
        del machine.allocations[address]


@serves("cudaPointerGetAttributes", context=False)
def _pointer_attributes(attributes: Word, address: Word) -> None:
    allocation = machine.find(address)
    if allocation is None:
        fields = 0, -2, 0, address  # the kind of memory, the device, and the address there and on the host
    else:
        fields = (1, 0, address, address) if allocation.device is None else (2, allocation.device, address, 0)
    ctypes.memmove(attributes, struct.pack("2i2Q", *fields), 24)


@serves("cudaMemcpyAsync")
def _copy(target: Word, source: Word, nbytes: c_size_t, kind: c_int, stream: Word) -> None:
    def copy() -> None:
        if kind in (_TO_DEVICE, _WITHIN_DEVICE) or machine.find(target):
            machine.require_live(target, nbytes)
        if kind in (_TO_HOST, _WITHIN_DEVICE) or machine.find(source):
            machine.require_live(source, nbytes)
        ctypes.memmove(target, source, nbytes)

    error, machine.thread.unreported = machine.thread.unreported, None
    if error:
        raise error
    if machine.capture_on(stream) and not (machine.find(target) and machine.find(source)):
        raise StandinError("a graph would replay this copy on host memory that is not pinned")
    machine.submit(stream, copy)


@serves("cudaMemcpy")
def _copy_and_wait(target: Word, source: Word, nbytes: c_size_t, kind: c_int) -> None:
    machine.refuse_during_capture("a blocking copy")
    _copy(target, source, nbytes, kind, 0)


@serves("cudaMemcpyPeerAsync")
def _copy_across(target: Word, to: c_int, source: Word, start: c_int, nbytes: c_size_t, stream: Word) -> None:
    _copy(target, source, nbytes, _WITHIN_DEVICE, stream)


@serves("cudaMemcpyPeer")
def _copy_across_and_wait(target: Word, to: c_int, source: Word, start: c_int, nbytes: c_size_t) -> None:
    _copy_and_wait(target, source, nbytes, _WITHIN_DEVICE)


@serves("cudaMemsetAsync")
def _fill(target: Word, byte: c_int, nbytes: c_size_t, stream: Word) -> None:
    machine.submit(stream, lambda: machine.view(target, "uint8", (nbytes,), (1,)).fill(byte & 0xFF))


@serves("cudaMemset")
def _fill_and_wait(target: Word, byte: c_int, nbytes: c_size_t) -> None:
    _fill(target, byte, nbytes, 0)


# Streams


@serves("cudaStreamCreateWithPriority")
def _create_stream(handle: WordOut, flags: c_uint, priority: c_int) -> None:
    handle[0] = number = next(machine.handles)
    machine.streams[number] = machine.Stream(current_device(), flags, priority)


@serves("cudaStreamCreateWithFlags")
def _create_stream_with_flags(handle: WordOut, flags: c_uint) -> None:
    _create_stream(handle, flags, 0)


@serves("cudaStreamCreate")
def _create_plain_stream(handle: WordOut) -> None:
    _create_stream(handle, 0, 0)


@serves("cudaStreamDestroy", context=False)
def _destroy_stream(handle: Word) -> None:
    del machine.streams[handle]


@serves("cudaDeviceGetStreamPriorityRange")
def _priorities(least: IntOut, greatest: IntOut) -> None:
    least[0], greatest[0] = 0, -5


@serves("cudaStreamGetFlags")
def _stream_flags(handle: Word, flags: IntOut) -> None:
    flags[0] = getattr(machine.stream(handle), "flags", 0)


@serves("cudaStreamGetPriority")
def _stream_priority(handle: Word, priority: IntOut) -> None:
    priority[0] = getattr(machine.stream(handle), "priority", 0)


@serves("cudaStreamSynchronize", "cudaStreamQuery")
def _synchronize_stream(handle: Word) -> None:
    if machine.capture_on(handle):
        raise StandinError("a stream cannot be synchronized while it is capturing")
    machine.refuse_during_capture("waiting for a stream")


# Events. Their times are the host's: they measure the simulator, and say nothing about a GPU.


@dataclasses.dataclass
class _Event:
    timed: bool
    seconds: float | None = None
    capture: machine.Graph | None = None


_events: dict[int, _Event] = {}


@serves("cudaEventCreateWithFlags")
def _create_event(handle: WordOut, flags: c_uint) -> None:
    handle[0] = number = next(machine.handles)
    _events[number] = _Event(timed=not flags & _DISABLE_TIMING)


@serves("cudaEventCreate")
def _create_plain_event(handle: WordOut) -> None:
    _create_event(handle, 0)


@serves("cudaEventDestroy", context=False)
def _destroy_event(handle: Word) -> None:
    del _events[handle]


@serves("cudaEventRecord", "cudaEventRecordWithFlags")
def _record_event(handle: Word, stream: Word) -> None:
    event = _events[handle]
    event.capture = machine.capture_on(stream)
    event.seconds = None if event.capture else time.perf_counter()


@serves("cudaEventQuery", "cudaEventSynchronize", context=False)
def _synchronize_event(handle: Word) -> None:
    if _events[handle].capture:
        raise StandinError("an event that was recorded while capturing cannot be waited for")


@serves("cudaEventElapsedTime", "cudaEventElapsedTime_v2", context=False)
def _elapsed(milliseconds: POINTER(c_float), start_handle: Word, end_handle: Word) -> None:
    start, end = _events[start_handle], _events[end_handle]
    if not (start.timed and end.timed) or start.seconds is None or end.seconds is None:
        raise StandinError("an elapsed time needs two timing events, recorded outside a capture")
    milliseconds[0] = 1e3 * (end.seconds - start.seconds)


@serves("cudaStreamWaitEvent")
def _wait_for_event(handle: Word, event: Word, flags: c_uint) -> None:
    stream, graph = machine.stream(handle), _events[event].capture
    if graph and any(other.capture is graph for other in list(machine.streams.values())):
        if stream is None:
            raise StandinError("the default stream cannot wait for a stream that is capturing")
        stream.capture = graph  # waiting for a captured event joins the capture
