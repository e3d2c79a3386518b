"""Runs a job on the buffers that XLA lends to a callback, as NumPy or CuPy arrays on the same memory.

JAX may lack 64 bits, so they can come as two uint32 words, along one more dimension than the port has.
"""

import math
from typing import Any

import numpy as np

from opgen.interop.jax.jobs import Job
from opgen.interop.numpy import ADAPTER as NUMPY
from opgen.ir import dtypes
from opgen.ir.graph import Port
from opgen.runtime.cuda import devices, nvrtc


def _host_array(port: Port, buffer: Any) -> np.ndarray:
    array = np.asarray(buffer)
    if array.ndim == len(port.dims):
        return array
    return np.ascontiguousarray(array).view(dtypes.to_numpy(port.dtype)).reshape(array.shape[:-1])


def _device_array(cupy: Any, port: Port, buffer: Any, device: int) -> Any:
    """The dtype is the port's: `__cuda_array_interface__` cannot name bfloat16."""
    from opgen.interop.cupy import to_cupy

    interface = buffer.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"][: len(port.dims)]), to_cupy(port.dtype)
    if 0 in shape:
        return cupy.ndarray(shape, dtype)
    memory = cupy.cuda.UnownedMemory(interface["data"][0], math.prod(shape) * dtype.itemsize, buffer, device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def run_on_host(job: Job, context: Any, outputs: Any, *inputs: Any) -> None:
    job.run(NUMPY, list(map(_host_array, job.inputs, inputs)), list(map(_host_array, job.outputs, outputs)))


def run_on_device(job: Job, context: Any, outputs: Any, *inputs: Any) -> None:
    cupy, device = nvrtc.import_cupy(), outputs[0].__dlpack_device__()[1]
    from opgen.interop.cupy import ADAPTER

    # CuPy's pool hands a freed temporary only to work on the same stream, so nothing waits for the kernels.
    with devices.on(device), ADAPTER.using_stream(device, context.stream):
        arrays = [_device_array(cupy, port, buffer, device) for port, buffer in zip(job.inputs, inputs)]
        job.run(ADAPTER, arrays, [_device_array(cupy, port, x, device) for port, x in zip(job.outputs, outputs)])
