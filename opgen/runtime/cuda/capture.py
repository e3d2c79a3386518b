"""CUDA graph capture: finding out about it, keeping objects alive as long as the graph, and working beside it."""

import contextlib
import ctypes
import functools
import gc
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from opgen.runtime.cuda import devices, nvrtc

_ACTIVE = 1  # CU_STREAM_CAPTURE_STATUS_ACTIVE
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NO_DESTRUCTOR_SYNC = 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
_MOVE = 1  # CU_GRAPH_USER_OBJECT_MOVE

# The driver reports a graph's end from a thread of its own, which must not wait for the GIL or call CUDA. So it only
# releases one of the interpreter's C locks, which the garbage collector polls.
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class Capture:
    """One capture. What is put in `kept` lives until its graph is destroyed and the last replay has ended."""

    def __init__(self, graph: c_void_p) -> None:
        self.kept: dict[Any, Any] = {}
        self.lock, user_object = _new_lock(), c_void_p()
        _acquire(self.lock, False)
        devices.call("cuUserObjectCreate", byref(user_object), c_void_p(self.lock), _release, 1, _NO_DESTRUCTOR_SYNC)
        devices.call("cuGraphRetainUserObject", graph, user_object, 1, _MOVE)

    def keep(self, value: Any) -> None:
        self.kept[id(value)] = value


_captures: dict[int, Capture] = {}  # by the driver's id, which a process never uses twice


def current(device: int, stream: int) -> Capture | None:
    """The capture that is recording `stream`, if there is one."""
    if not stream:  # the default stream cannot be captured
        return None
    status, number, graph = c_int(), c_uint64(), c_void_p()
    with devices.on(device):
        outputs = byref(status), byref(number), byref(graph), None, None
        devices.call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *outputs)
        if status.value != _ACTIVE:
            return None
        if number.value not in _captures:
            if _drop_destroyed not in gc.callbacks:
                gc.callbacks.append(_drop_destroyed)
            _captures[number.value] = Capture(graph)
    return _captures[number.value]


def _drop_destroyed(phase: str, info: Any) -> None:
    """Runs around each collection. CuPy's memory pool starts one before it reports that it is out of memory."""
    for number, capture in list(_captures.items()):
        if _acquire(capture.lock, False):
            del _captures[number]
            _release(capture.lock)
            _free_lock(capture.lock)


@functools.cache
def _side_stream(device: int) -> int:
    runtime = nvrtc.import_cupy().cuda.runtime
    return runtime.streamCreateWithFlags(runtime.streamNonBlocking)


@contextlib.contextmanager
def aside(device: int) -> Iterator[int]:
    """Gives a stream for setup work that must run once, now, and not in each replay. Leaving waits for that work.

    A capture in global mode, as PyTorch's is, forbids allocating and waiting to every thread that is not relaxed.
    """
    mode = c_int(_RELAXED)
    with devices.on(device):
        devices.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield _side_stream(device)
            nvrtc.import_cupy().cuda.runtime.streamSynchronize(_side_stream(device))
        finally:
            devices.call("cuThreadExchangeStreamCaptureMode", byref(mode))
