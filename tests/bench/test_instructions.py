"""Expected counts follow from the source."""

import numpy as np
import pytest

from opgen.bench import instructions
from opgen.runtime.cuda import nvrtc

SOURCE = """
extern "C" __global__ void strided(volatile float* x, long long n, long long d) {
    for (long long i = blockIdx.x; i < n / d + n % 7; i += gridDim.x) x[i] = 1.0f;
}

extern "C" __global__ void arms(volatile float* x) {
    if (reinterpret_cast<unsigned long long>(x) % 16) {
        for (int i = 0; i < 20; ++i) x[i];
    } else if (threadIdx.x < 32) {
        for (int i = 0; i < 15; ++i) x[i] = 0.0f;
    }
}

extern "C" __global__ void ragged(volatile float* x, const int* length) {
    for (int i = 0, n = length[1]; i < n; ++i) x[i] = 1.0f;
}
"""


def count(name, grid, block, formats, *args, memory={}):  # noqa: B006
    return instructions.count(nvrtc.compile_source(SOURCE, "sm_90").cubin, name, grid, block, formats, args, memory)


@pytest.mark.parametrize(("n", "d", "trips"), [(7000, 7, 1000), (7 * 2**40, 2**37, 56), (84 * 12345, 12345, 84)])
def test_a_loop_makes_the_trips_that_its_arguments_give(n, d, trips):
    issued = count("strided", 4, 64, "Pqq", 4096, n, d)
    assert issued["STG"] == 2 * trips
    assert bool(issued["CALL"]) == (n >= 2**32)


def test_the_address_and_the_warp_choose_the_arm():
    aligned, misaligned = (count("arms", 3, 128, "P", address) for address in (4096, 4100))
    assert (aligned["LDG"], aligned["STG"]) == (0, 3 * 15)
    assert (misaligned["LDG"], misaligned["STG"]) == (3 * 4 * 20, 0)


def test_a_loop_on_data_needs_the_data():
    assert count("ragged", 1, 32, "PP", 4096, 8192, memory={8192: np.array([5, 37], np.int32)})["STG"] == 37
    with pytest.raises(instructions.UncountableError, match="depend on data"):
        count("ragged", 1, 32, "PP", 4096, 8192)
