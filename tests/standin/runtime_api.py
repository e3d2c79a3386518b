"""The CUDA runtime calls that CuPy makes, under CuPy's names for them. Those left out fail in the real runtime."""

import ctypes
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

from cupy_backends.cuda.api import runtime

from standin import machine
from standin.machine import StandinError

HANDLERS: dict[str, Callable[..., Any]] = {}
MEMORY_BYTES = 80 << 30
MULTIPROCESSORS = 132
L2_BYTES = 1 << 20  # small, because benchmarks flush it


@dataclasses.dataclass
class _Event:
    timed: bool
    seconds: float | None = None
    capture: machine.Graph | None = None


_events: dict[int, _Event] = {}
_graphs: dict[int, machine.Graph] = {}


def _serves(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


# Devices

HANDLERS.update(
    getDeviceCount=lambda: len(machine.ARCHITECTURES),
    driverGetVersion=lambda: 13000,
    runtimeGetVersion=lambda: 13000,
    deviceCanAccessPeer=lambda device, peer: 0,
    memGetInfo=lambda: (MEMORY_BYTES - sum(a.nbytes for a in list(machine.allocations.values())), MEMORY_BYTES),
)


@_serves("getDeviceProperties")
def _properties(device: int) -> dict[str, Any]:
    if not 0 <= device < len(machine.ARCHITECTURES):
        raise runtime.CUDARuntimeError(101)  # cudaErrorInvalidDevice
    major, minor = divmod(machine.ARCHITECTURES[device], 10)
    return {
        "name": b"Stand-in (no GPU)",
        "major": major,
        "minor": minor,
        "multiProcessorCount": MULTIPROCESSORS,
        "l2CacheSize": L2_BYTES,
        "totalGlobalMem": MEMORY_BYTES,
    }


@_serves("deviceGetAttribute")
def _attribute(attribute: int, device: int) -> int:
    properties = _properties(device)
    known = {
        75: properties["major"],  # CuPy exports no names for these two
        76: properties["minor"],
        runtime.cudaDevAttrMultiProcessorCount: MULTIPROCESSORS,
        runtime.cudaDevAttrL2CacheSize: L2_BYTES,
        runtime.cudaDevAttrMaxThreadsPerBlock: 1024,
        runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin: machine.SHARED_BYTES[device],
        runtime.cudaDevAttrWarpSize: 32,
    }
    if attribute not in known:
        raise runtime.CUDARuntimeError(1)  # cudaErrorInvalidValue, which Device.attributes passes over
    return known[attribute]


@_serves("setDevice")
def _set_device(device: int) -> None:
    _properties(device)
    _library().standin_set_device(device)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


# Memory

HANDLERS.update(
    malloc=lambda nbytes: machine.allocate(nbytes, runtime.getDevice()),
    hostAlloc=lambda nbytes, flags: machine.allocate(nbytes, None),
    free=machine.free,
    freeHost=machine.free,
    pointerGetMemoryType=lambda address: _pointer_attributes(address).type,
)


@_serves("pointerGetAttributes")
def _pointer_attributes(address: int) -> Any:
    allocation = machine.find(address)
    if allocation is None:
        return runtime.PointerAttributes(-2, 0, address, runtime.memoryTypeUnregistered)
    if allocation.device is None:
        return runtime.PointerAttributes(0, address, address, runtime.memoryTypeHost)
    return runtime.PointerAttributes(allocation.device, address, 0, runtime.memoryTypeDevice)


@_serves("memcpy", "memcpyAsync")
def _copy(target: int, source: int, nbytes: int, kind: int, stream: int = 0) -> None:
    def copy() -> None:
        if kind in (runtime.memcpyHostToDevice, runtime.memcpyDeviceToDevice) or machine.find(target):
            machine.require_live(target, nbytes)
        if kind in (runtime.memcpyDeviceToHost, runtime.memcpyDeviceToDevice) or machine.find(source):
            machine.require_live(source, nbytes)
        ctypes.memmove(target, source, nbytes)

    machine.submit(stream, copy)


@_serves("memcpyPeer", "memcpyPeerAsync")
def _copy_across(
    target: int, target_device: int, source: int, source_device: int, nbytes: int, stream: int = 0
) -> None:
    _copy(target, source, nbytes, runtime.memcpyDeviceToDevice, stream)


@_serves("memset", "memsetAsync")
def _fill(target: int, byte: int, nbytes: int, stream: int = 0) -> None:
    def fill() -> None:
        machine.require_live(target, nbytes)
        ctypes.memset(target, byte, nbytes)

    machine.submit(stream, fill)


# Streams

HANDLERS.update(
    streamGetFlags=lambda handle: getattr(machine.stream(handle), "flags", 0),
    streamGetPriority=lambda handle: getattr(machine.stream(handle), "priority", 0),
    streamIsCapturing=lambda handle: machine.capture_on(handle) is not None,
    streamQuery=lambda handle: _synchronize_stream(handle) or 0,
)


@_serves("streamCreate", "streamCreateWithFlags", "streamCreateWithPriority")
def _create_stream(flags: int = 0, priority: int = 0) -> int:
    handle = next(machine.handles)
    machine.streams[handle] = machine.Stream(runtime.getDevice(), flags, priority)
    return handle


@_serves("streamDestroy")
def _destroy_stream(handle: int) -> None:
    del machine.streams[handle]


@_serves("streamSynchronize")
def _synchronize_stream(handle: int) -> None:
    if machine.capture_on(handle):
        raise StandinError("a stream cannot be synchronized while it is capturing")


@_serves("deviceSynchronize")
def _synchronize_device() -> None:
    if any(stream.capture and stream.device == runtime.getDevice() for stream in list(machine.streams.values())):
        raise StandinError("a device cannot be synchronized while one of its streams is capturing")


# Events. Their times are the host's: they measure the simulator, and say nothing about a GPU.

HANDLERS.update(eventQuery=lambda handle: 0, eventSynchronize=lambda handle: None)


@_serves("eventCreate", "eventCreateWithFlags")
def _create_event(flags: int = 0) -> int:
    handle = next(machine.handles)
    _events[handle] = _Event(timed=not flags & runtime.eventDisableTiming)
    return handle


@_serves("eventDestroy")
def _destroy_event(handle: int) -> None:
    del _events[handle]


@_serves("eventRecord")
def _record_event(handle: int, stream: int) -> None:
    event = _events[handle]
    event.capture = machine.capture_on(stream)
    event.seconds = None if event.capture else time.perf_counter()


@_serves("eventElapsedTime")
def _elapsed_milliseconds(start_handle: int, end_handle: int) -> float:
    start, end = _events[start_handle], _events[end_handle]
    if not (start.timed and end.timed) or start.seconds is None or end.seconds is None:
        raise StandinError("an elapsed time needs two timing events, recorded outside a capture")
    return 1e3 * (end.seconds - start.seconds)


@_serves("streamWaitEvent")
def _wait_for_event(handle: int, event: int, flags: int = 0) -> None:
    stream, graph = machine.stream(handle), _events[event].capture
    if stream and graph and any(other.capture is graph for other in list(machine.streams.values())):
        stream.capture = graph  # waiting for a captured event joins the capture


# Graphs

HANDLERS.update(graphUpload=lambda handle, stream: None)


@_serves("streamBeginCapture")
def _begin_capture(handle: int, mode: int = 0) -> None:
    stream = machine.stream(handle)
    if stream is None or stream.capture:
        raise StandinError("a capture needs a stream that is neither a default one nor capturing")
    stream.capture = machine.Graph()


@_serves("streamEndCapture")
def _end_capture(handle: int) -> int:
    graph = machine.capture_on(handle)
    if graph is None:
        raise StandinError("this stream is not capturing")
    for stream in list(machine.streams.values()):
        if stream.capture is graph:
            stream.capture = None
    return _name_graph(graph)


@_serves("graphInstantiate")
def _instantiate_graph(handle: int) -> int:
    return _name_graph(_graphs[handle])


def _name_graph(graph: machine.Graph) -> int:
    handle = next(machine.handles)
    _graphs[handle] = graph
    return handle


@_serves("graphDestroy", "graphExecDestroy")
def _destroy_graph(handle: int) -> None:
    del _graphs[handle]


@_serves("graphLaunch")
def _launch_graph(handle: int, stream: int) -> None:
    for work in _graphs[handle].work:
        machine.submit(stream, work)
