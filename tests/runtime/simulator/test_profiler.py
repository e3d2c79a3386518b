"""The profiler's counts of sectors and requests."""

import numpy as np
import pytest
from runtime.simulator.kernels import aligned, fills, kernel, reads, run

from opgen.runtime import simulator


def test_traffic_shows_coalescing_and_width() -> None:
    x, y = aligned(np.zeros(2048)), aligned(np.zeros(512))
    assert run("wide_copy", 2, 64, x, y) == simulator.Traffic(2048, 2048, 4096, 8, 128, {16: 4096})
    assert run("copy", 4, 128, x, y, 1, 512) == simulator.Traffic(2048, 2048, 4096, 32, 128, {4: 4096})
    assert run("copy", 4, 128, x, y, 4, 512) == simulator.Traffic(8192, 2048, 10240, 32, 320, {4: 4096})
    assert run("copy", 4, 128, x, y, 0, 512) == simulator.Traffic(32, 2048, 2080, 32, 80, {4: 4096})
    assert run("no_warp_sync", 1, 64, x, y[:64], False) == simulator.Traffic(0, 256, 256, 2, 8, {4: 256})


@pytest.mark.parametrize("count", [1, 3, 70])
def test_a_row_counts_once_per_pass_and_a_shared_weight_once(count: int) -> None:
    x, weight, y = aligned(np.zeros(192)), aligned(np.zeros(64)), aligned(np.zeros(192))
    args = [x.ctypes.data, weight.ctypes.data, y.ctypes.data, count]
    buffers = [reads("x", x), reads("weight", weight), fills("y", y)]
    assert kernel("passes").launch_checked(3, 64, args, buffers) is None
    traffic = kernel("passes").launch_checked(3, 64, args, buffers, profile=True)
    assert traffic is not None
    assert (traffic.bytes_read, traffic.bytes_written) == (count * x.nbytes + weight.nbytes, y.nbytes)
    assert traffic.requests == 6 * 4 * count
