"""The stand-in's state: its devices, their memory, and streams that run work at once unless they are capturing."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NoReturn

import numpy as np

ARCHITECTURES = (90, 80)  # they differ, so that a cubin reused on the wrong device is refused
SHARED_BYTES = (227 * 1024, 163 * 1024)  # the most that each device gives a block whose function has opted in
DEFAULT_STREAMS = (0, 1, 2)  # the null, legacy and per-thread handles, valid on every device
ALIGNMENT = 512

handles = itertools.count(0x10000, 0x10)


class StandinError(RuntimeError):
    """A call that a real device would refuse or fault on, or that the stand-in cannot serve."""


def refuse_cupy_kernel(*args: object, **kwargs: object) -> NoReturn:
    raise StandinError(
        "CuPy's own kernels (arithmetic, reductions, casts, strided copies, random numbers) cannot run on the "
        "stand-in. Compute with NumPy: cupy.asarray sends an array and standin.to_host fetches any view."
    )


class Allocation:
    """Memory between two gaps, so that an overrun meets no neighbour. It starts as NaN, or -1 in integers."""

    def __init__(self, nbytes: int, device: int | None) -> None:
        self.nbytes = nbytes
        self.device = device  # None for pinned host memory
        self.storage = np.full(nbytes + 3 * ALIGNMENT, 0xFF, np.uint8)
        self.address = (self.storage.ctypes.data // ALIGNMENT + 2) * ALIGNMENT


@dataclasses.dataclass
class Graph:
    work: list[Callable[[], object]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Stream:
    device: int
    flags: int
    priority: int
    capture: Graph | None = None


allocations: dict[int, Allocation] = {}
streams: dict[int, Stream] = {}


def allocate(nbytes: int, device: int | None) -> int:
    allocation = Allocation(nbytes, device)
    allocations[allocation.address] = allocation
    return allocation.address


def free(address: int) -> None:
    # A graph replays on the temporaries of its capture, which on a real device stay mapped in a memory pool.
    if not any(stream.capture for stream in list(streams.values())):
        del allocations[address]


def find(address: int, nbytes: int = 0) -> Allocation | None:
    """The live allocation that holds all of these bytes."""
    likely = [allocations[address]] if address in allocations else list(allocations.values())
    return next((a for a in likely if a.address <= address <= a.address + a.nbytes - nbytes), None)


def require_live(address: int, nbytes: int) -> None:
    if nbytes and find(address, nbytes) is None:
        raise StandinError(f"the {nbytes} bytes at {address:#x} are not within one live allocation")


def stream(handle: int) -> Stream | None:
    """The stream behind a handle; None for a default stream."""
    if handle not in streams and handle not in DEFAULT_STREAMS:
        raise StandinError(f"{handle:#x} is not a live stream")
    return streams.get(handle)


def capture_on(handle: int) -> Graph | None:
    found = stream(handle)
    return found.capture if found else None


def submit(handle: int, work: Callable[[], object]) -> None:
    if graph := capture_on(handle):
        graph.work.append(work)
    else:
        work()
