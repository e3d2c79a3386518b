"""Runs a function on the buffers that XLA lends to a callback, as NumPy or CuPy arrays on the same memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgen import options
from opgen.interop.numpy import ADAPTER as NUMPY
from opgen.ir import dtypes
from opgen.ir.graph import Port
from opgen.runtime import nvrtc
from opgen.runtime.arrays import Shape
from opgen.runtime.function import Function

Callback = Callable[..., None]


def shape_at(port: Port, shape: Sequence[int]) -> Shape:
    """An array's shape as its port sees it. JAX may lack 64 bits, so such a scalar can come as two uint32 words."""
    return tuple(shape[: len(port.dims)])


def host_array(port: Port, buffer: Any) -> np.ndarray:
    array = np.asarray(buffer)
    if array.ndim == len(port.dims):
        return array
    return np.ascontiguousarray(array).view(dtypes.to_numpy(port.dtype)).reshape(array.shape[:-1])


def _device_array(cupy: Any, port: Port, buffer: Any, device: int) -> Any:
    """The dtype is the port's: `__cuda_array_interface__` cannot name bfloat16."""
    interface = buffer.__cuda_array_interface__
    shape, dtype = shape_at(port, interface["shape"]), dtypes.to_numpy(port.dtype)
    if 0 in shape:
        return cupy.ndarray(shape, dtype)
    memory = cupy.cuda.UnownedMemory(interface["data"][0], math.prod(shape) * dtype.itemsize, buffer, device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


class _Stream:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _on_host(
    function: Function, scalars: Sequence[float], chosen: options.Options, context: Any, outputs: Any, *inputs: Any
) -> None:
    with options.using(chosen):
        into = list(map(host_array, function.outputs, outputs))
        function.run(NUMPY, list(map(host_array, function.inputs, inputs)), scalars, into)


def _on_device(
    function: Function, scalars: Sequence[float], chosen: options.Options, context: Any, outputs: Any, *inputs: Any
) -> None:
    cupy, device = nvrtc.import_cupy(), outputs[0].__dlpack_device__()[1]
    from opgen.interop.cupy import ADAPTER

    # CuPy's pool hands a freed temporary only to work on the same stream, so nothing waits for the kernels.
    with options.using(chosen), cupy.cuda.Device(device), cupy.cuda.Stream.from_external(_Stream(context.stream)):
        arrays = [_device_array(cupy, port, buffer, device) for port, buffer in zip(function.inputs, inputs)]
        into = [_device_array(cupy, port, buffer, device) for port, buffer in zip(function.outputs, outputs)]
        function.run(ADAPTER, arrays, scalars, into)


def callback(platform: str, function: Function, scalars: Sequence[float], chosen: options.Options) -> Callback:
    """For `buffer_callback`. XLA calls it on a thread of its own, so it brings its options."""
    return functools.partial(_on_host if platform == "cpu" else _on_device, function, scalars, chosen)
