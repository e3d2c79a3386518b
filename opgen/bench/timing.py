"""Times work on the current CUDA device with events, each run starting from a cold L2 cache."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from opgen.errors import BackendError
from opgen.runtime.cuda import devices, driver, nvrtc

REPEATS = 20
_WARM_UPS = 2
_CACHES = 8  # the size of the scratch memory, in L2 caches
_MOST_FILLS = 200
_BLOCK = 256

# Writing would empty the cache too, but leave dirty lines for the timed kernel to write back.
_SWEEP = """
struct alignas(16) Words { unsigned a, b, c, d; };

extern "C" __global__ void sweep(const Words* zeros, unsigned* never) {
    const Words words = zeros[blockIdx.x * blockDim.x + threadIdx.x];
    if (words.a | words.b | words.c | words.d) *never = 0;
}
"""


def device_name() -> str | None:
    """The current CUDA device, or None if there is none."""
    try:
        devices.capability(0)
    except BackendError:
        return None
    runtime = nvrtc.import_cupy().cuda.runtime
    return runtime.getDeviceProperties(runtime.getDevice())["name"].decode()


class Stopwatch:
    """Works on CuPy's current stream. By default that is also PyTorch's."""

    def __init__(self, repeats: int = REPEATS) -> None:
        self.cuda, self.repeats = nvrtc.import_cupy().cuda, repeats
        self.device = self.cuda.runtime.getDevice()
        self.cache_bytes = self.cuda.runtime.getDeviceProperties(self.device)["l2CacheSize"]
        self._bytes = _CACHES * self.cache_bytes
        self._scratch = self.cuda.alloc(self._bytes)
        self._sweep = driver.Kernel(_SWEEP, "sweep", "PP", "sweep.cu")
        self._fill()
        self._fill_seconds = self._between_events(self._fill)

    def _fill(self) -> None:
        self._scratch.memset_async(0, self._bytes, self.cuda.get_current_stream())

    def _between_events(self, work: Callable[..., Any], *arguments: Any) -> float:
        start, end = self.cuda.Event(), self.cuda.Event()
        start.record()
        work(*arguments)
        end.record()
        end.synchronize()
        return self.cuda.get_elapsed_time(start, end) / 1e3

    def seconds(self, work: Callable[[Any], Any], prepare: Callable[[], Any] = lambda: None) -> float:
        """The median time on the device of `work(prepare())`, without that of `prepare`.

        The device is kept busy while the host queues the work, so that the host's own time stays out.
        """
        for _ in range(_WARM_UPS):
            prepared, began = prepare(), time.perf_counter()
            work(prepared)
            host_seconds = time.perf_counter() - began
            self.cuda.get_current_stream().synchronize()
        fills = min(math.ceil(2 * host_seconds / self._fill_seconds), _MOST_FILLS)
        times = []
        for _ in range(self.repeats):
            prepared = prepare()
            for _ in range(fills):
                self._fill()
            blocks, address = 2 * self.cache_bytes // (16 * _BLOCK), self._scratch.ptr
            self._sweep.launch(self.device, self.cuda.get_current_stream().ptr, blocks, _BLOCK, (address, address))
            times.append(self._between_events(work, prepared))
        return statistics.median(times)

    def copy_bandwidth(self) -> float:
        """The bytes read plus written per second by a copy within the device."""
        return 2 * self._bytes / self.copy_seconds(self._bytes)

    def copy_seconds(self, size: int) -> float:
        """The time of a copy of `size` bytes within the device."""
        source, target = self.cuda.alloc(size), self.cuda.alloc(size)
        stream = self.cuda.get_current_stream()
        source.memset_async(1, size, stream)
        return self.seconds(lambda _: target.copy_from_device_async(source, size, stream))
