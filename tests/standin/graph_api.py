"""Stream capture and graphs, in the runtime and in the driver."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_uint

from standin import machine
from standin.machine import StandinError
from standin.native import serves
from standin.runtime_api import IntOut, Word, WordOut

_user_objects: dict[int, Callable[[], object]] = {}  # each one's destructor


@serves("cudaStreamBeginCapture")
def _begin(handle: Word, mode: c_int) -> None:
    stream = machine.stream(handle)
    if stream is None or stream.capture:
        raise StandinError("a capture needs a stream that is neither a default one nor capturing")
    stream.capture = graph = machine.Graph(mode)
    machine.graphs[graph.handle] = graph


@serves("cudaStreamEndCapture")
def _end(handle: Word, result: WordOut) -> None:
    graph = machine.capture_on(handle)
    if graph is None:
        raise StandinError("this stream is not capturing")
    for stream in list(machine.streams.values()):
        if stream.capture is graph:
            stream.capture = None
    result[0] = graph.handle


@serves("cudaStreamIsCapturing")
def _is_capturing(handle: Word, status: IntOut) -> None:
    status[0] = machine.capture_on(handle) is not None


@serves("cudaStreamGetCaptureInfo", "cudaStreamGetCaptureInfo_v2", "cuStreamGetCaptureInfo_v2")
def _capture_info(handle: Word, status: IntOut, number: WordOut, graph: WordOut) -> None:
    _is_capturing(handle, status)
    for result in (number, graph):
        if result and status[0]:
            result[0] = machine.capture_on(handle).handle


@serves("cudaThreadExchangeStreamCaptureMode", "cuThreadExchangeStreamCaptureMode", context=False)
def _exchange_mode(mode: IntOut) -> None:
    mode[0], machine.thread.capture_mode = machine.thread.capture_mode, mode[0]


@serves("cudaGraphGetNodes")
def _count_nodes(handle: Word, nodes: Word, count: WordOut) -> None:
    if nodes:
        raise StandinError("the stand-in can count a graph's nodes, but not list them")
    count[0] = len(machine.graphs[handle].work)


@serves("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags")
def _instantiate(instance: WordOut, handle: Word) -> None:
    instance[0] = number = next(machine.handles)
    machine.graphs[number] = machine.graphs[handle]


@serves("cudaGraphUpload")
def _upload(handle: Word, stream: Word) -> None:
    machine.stream(stream)


@serves("cudaGraphLaunch")
def _launch(handle: Word, stream: Word) -> None:
    for work in machine.graphs[handle].work:
        machine.submit(stream, work)


@serves("cudaGraphDestroy", "cudaGraphExecDestroy", context=False)
def _destroy(handle: Word) -> None:
    graph = machine.graphs.pop(handle)
    if graph not in machine.graphs.values():
        for destructor in graph.destructors:
            destructor()


@serves("cuUserObjectCreate")
def _create_user_object(handle: WordOut, argument: Word, destructor: Word, references: c_uint, flags: c_uint) -> None:
    if (references, flags) != (1, 1):
        raise StandinError("a user object needs CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, and here has one reference")
    handle[0] = number = next(machine.handles)
    _user_objects[number] = lambda: ctypes.CFUNCTYPE(None, Word)(destructor)(argument)


@serves("cuGraphRetainUserObject")
def _retain_user_object(handle: Word, user_object: Word, references: c_uint, flags: c_uint) -> None:
    if (references, flags) != (1, 1):
        raise StandinError("the stand-in only moves a user object's one reference to a graph")
    machine.graphs[handle].destructors.append(_user_objects.pop(user_object))
