"""A record of the kernels launched, on the stand-in or on a real driver."""

import contextlib
import ctypes
import dataclasses
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

recorders: dict[int, list["Launch"]] = {}  # by id, because two empty lists are equal


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    device: int
    stream: int
    grid: int
    block: int
    shared: int  # bytes of dynamic shared memory
    args: tuple[bytes, ...]  # each as long as the cubin says its parameter is

    def unpack(self, formats: str) -> tuple[Any, ...]:
        return tuple(struct.unpack(code, data)[0] for code, data in zip(formats, self.args, strict=True))


@contextlib.contextmanager
def from_standin() -> Iterator[list[Launch]]:
    """Collects opgen's kernels at the stand-in's cuLaunchKernel, from any thread. Replays do not pass there."""
    launches: list[Launch] = []
    recorders[id(launches)] = launches
    try:
        yield launches
    finally:
        del recorders[id(launches)]


@contextlib.contextmanager
def from_binding() -> Iterator[list[Launch]]:
    """Collects the launches that Python code, such as opgen, hands to CuPy's binding. Needs a CUDA 12.4 driver."""
    import cupy

    launches: list[Launch] = []
    launch_kernel = cupy.cuda.driver.launchKernel

    def spy(function: int, *args: int) -> None:
        grid, _, _, block, _, _, shared, stream, params, extra = args
        launch_kernel(function, *args)
        name, layout = _describe(function)
        arguments = read_arguments(layout, params, extra)
        launches.append(Launch(name, cupy.cuda.runtime.getDevice(), stream, grid, block, shared, arguments))

    with mock.patch.object(cupy.cuda.driver, "launchKernel", spy):
        yield launches


def _describe(function: int) -> tuple[str, list[tuple[int, int]]]:
    libcuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(function)
    name, offset, size = ctypes.c_char_p(), ctypes.c_size_t(), ctypes.c_size_t()
    assert libcuda.cuFuncGetName(ctypes.byref(name), handle) == 0 and name.value
    layout = []
    for index in itertools.count():
        if libcuda.cuFuncGetParamInfo(handle, ctypes.c_size_t(index), ctypes.byref(offset), ctypes.byref(size)):
            break
        layout.append((offset.value, size.value))
    return name.value.decode(), layout


def read_arguments(layout: Sequence[tuple[int, int]], params: int | None, extra: int | None) -> tuple[bytes, ...]:
    """The bytes of each (offset, size) parameter, from either of cuLaunchKernel's two ways to pass them."""
    if params and not extra:  # a pointer to each argument; no driver can tell how many there are
        return tuple(ctypes.string_at(_word(params, index), size) for index, (_, size) in enumerate(layout))
    packed = b""
    if extra:  # a list of keys and values that ends in 0: 1 is a buffer, and 2 points to its size
        keys = itertools.takewhile(bool, (_word(extra, index) for index in itertools.count(step=2)))
        values = {key: _word(extra, 2 * index + 1) for index, key in enumerate(keys)}
        packed = ctypes.string_at(values[1], _word(values[2], 0))
    expected = sum(layout[-1]) if layout else 0
    if len(packed) != expected:
        sizes = [size for _, size in layout]
        raise ValueError(f"got {len(packed)} bytes of arguments, but parameters of sizes {sizes} take {expected}")
    return tuple(packed[offset : offset + size] for offset, size in layout)


def _word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value
