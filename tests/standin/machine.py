"""The stand-in's state: its devices, their memory, and streams that run work at once unless they are capturing."""

import ctypes
import dataclasses
import itertools
import os
import threading
from collections.abc import Callable

import numpy as np

# By default they differ, so that a cubin reused on the wrong device is refused.
ARCHITECTURES = tuple(map(int, os.environ.get("STANDIN_DEVICES", "90,80").split(",")))
DEFAULT_STREAMS = (0, 1, 2)  # the null, legacy and per-thread handles, valid on every device
ALIGNMENT = 512
GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # the modes of a capture, and of a thread

_MOST_POISONED = 2**24  # bytes; larger allocations are pools and workspaces

handles = itertools.count(0x10000, 0x10)


class StandinError(RuntimeError):
    """A call that a real device would refuse or fault on, or that the stand-in cannot serve."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def shared_bytes(device: int) -> int:
    """The most shared memory that a device gives a block whose function has opted in."""
    return 1024 * {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}.get(ARCHITECTURES[device], 99)


class Allocation:
    """Memory between two gaps, so that an overrun meets no neighbour. It starts as NaN, or -1 in integers."""

    def __init__(self, nbytes: int, device: int | None) -> None:
        self.nbytes = nbytes
        self.device = device  # None for pinned host memory
        self.storage = np.empty(nbytes + 3 * ALIGNMENT, np.uint8)
        self.storage[:_MOST_POISONED] = 0xFF
        self.address = (self.storage.ctypes.data // ALIGNMENT + 2) * ALIGNMENT


@dataclasses.dataclass(eq=False)
class Graph:
    mode: int
    handle: int = dataclasses.field(default_factory=lambda: next(handles))
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    work: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    destructors: list[Callable[[], object]] = dataclasses.field(default_factory=list)  # of its user objects


@dataclasses.dataclass
class Stream:
    device: int
    flags: int
    priority: int
    capture: Graph | None = None


class _Thread(threading.local):
    capture_mode = GLOBAL
    unreported: StandinError | None = None  # of a launch, as on a GPU, where a later call reports a fault


allocations: dict[int, Allocation] = {}
streams: dict[int, Stream] = {}
graphs: dict[int, Graph] = {}  # by the handles of a graph and of its instances
thread = _Thread()


def allocate(nbytes: int, device: int | None) -> int:
    allocation = Allocation(nbytes, device)
    allocations[allocation.address] = allocation
    return allocation.address


def find(address: int, nbytes: int = 0) -> Allocation | None:
    """The live allocation that holds all of these bytes."""
    likely = [allocations[address]] if address in allocations else list(allocations.values())
    return next((a for a in likely if a.address <= address <= a.address + a.nbytes - nbytes), None)


def require_live(address: int, nbytes: int) -> None:
    if nbytes and find(address, nbytes) is None:
        raise StandinError(f"the {nbytes} bytes at {address:#x} are not within one live allocation")


def view(address: int, dtype: np.typing.DTypeLike, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """A NumPy array on live memory of the device. The strides count elements, and none is negative."""
    itemsize = np.dtype(dtype).itemsize
    nbytes = 0 if 0 in shape else itemsize * (1 + sum((size - 1) * step for size, step in zip(shape, strides)))
    require_live(address, nbytes)
    memory = (ctypes.c_char * nbytes).from_address(address) if nbytes else None
    return np.ndarray(shape, dtype, memory, strides=[itemsize * step for step in strides])


def stream(handle: int) -> Stream | None:
    """The stream behind a handle; None for a default stream."""
    if handle not in streams and handle not in DEFAULT_STREAMS:
        raise StandinError(f"{handle:#x} is not a live stream")
    return streams.get(handle)


def require_stream_of(device: int, handle: int) -> None:
    if (queue := stream(handle)) and queue.device != device:
        raise StandinError(f"the stream belongs to device {queue.device}, but device {device} is current")


def capture_on(handle: int) -> Graph | None:
    found = stream(handle)
    return found.capture if found else None


def refuse_during_capture(action: str) -> None:
    """The rule for the calls that CUDA counts as unsafe: allocating, freeing and waiting."""
    for graph in [queue.capture for queue in list(streams.values()) if queue.capture]:
        own = graph.thread == threading.get_ident() and graph.mode != RELAXED
        if thread.capture_mode != RELAXED and (own or graph.mode == thread.capture_mode == GLOBAL):
            raise StandinError(f"{action} is not permitted while a stream is capturing", status=900)


def submit(handle: int, work: Callable[[], object]) -> None:
    if graph := capture_on(handle):
        graph.work.append(work)
    else:
        work()
