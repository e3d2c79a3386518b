"""Expected counts come from the source, or from the addresses in the listing: an instruction takes 16 bytes."""

import importlib.util
from collections import Counter

import pytest

from opgen.errors import ArgumentError, BackendError
from opgen.ir.nodes import walk
from opgen.runtime.cuda import nvrtc, sass

SOURCE = """
extern "C" __global__ void slow_paths(float* x) { x[0] = sqrtf(x[1] / x[2]) + 1.0f / x[3]; }

extern "C" __global__ void wide_division(double* x, long long* n) {
    x[0] = sqrt(x[1] / x[2]);
    n[0] = n[1] / n[2];
}

extern "C" __global__ void sine(float* x) { x[0] = sinf(x[1]); }

extern "C" __global__ void shuffles(float* x, int n) {
    float sum = 0.0f;
    #pragma unroll 1
    for (int i = threadIdx.x; i < n; i += 32) sum += __shfl_xor_sync(~0u, x[i], 1);
    x[0] = __shfl_xor_sync(~0u, sum, 2);
}

extern "C" __global__ void nested(volatile float* x, volatile int* y, int n) {
    int i = 0;
    #pragma unroll 1
    do {
        x[i] = 1.0f;
        #pragma unroll 1
        for (int j = 0; j < n; ++j) y[j];
        __syncthreads();
    } while (++i < n);
    #pragma unroll 1
    for (int k = 0; k < n; ++k) __nanosleep(k);
}

extern "C" __global__ void long_loop(volatile float* x, int n) {
    #pragma unroll 1
    for (int i = 0; i < n; ++i) {
        #pragma unroll
        for (int j = 0; j < 300; ++j) x[j] = 0.0f;
    }
}
"""


@pytest.fixture(params=["sm_80", "sm_90", "sm_100", "sm_120"])
def cubin(request):
    return nvrtc.compile_source(SOURCE, request.param).cubin


def reachable(cubin, name):
    """The opcodes that valid input can reach, and those of the whole kernel."""
    code = sass.instructions(cubin, name)
    reached = walk([0], lambda at: sass.successors(code, at))
    return Counter(code[at].opcode for at in reached), Counter(instruction.opcode for instruction in code)


@pytest.mark.parametrize("name", ["slow_paths", "wide_division"])
def test_the_slow_paths_of_division_and_roots_are_left_out(cubin, name):
    reached, every = reachable(cubin, name)
    assert every["CALL"] >= 3 and (reached["CALL"], reached["RET"], reached["MUFU"]) == (0, 0, 3)


def test_the_inline_reduction_of_huge_angles_is_left_out(cubin):
    reached, every = reachable(cubin, "sine")
    assert reached.total() < 40 < every.total()


def test_the_fallbacks_for_divergent_shuffles_are_left_out(cubin):
    reached, every = reachable(cubin, "shuffles")
    assert reached["SHFL"] == 2 < every["SHFL"]


def test_a_long_loop_is_found_however_it_is_left(cubin):
    code = sass.instructions(cubin, "long_loop")
    assert any(to < at - 300 for at in range(len(code)) for to in sass.successors(code, at))


def test_an_unknown_kernel_gets_the_nearest_name():
    with pytest.raises(ArgumentError, match=r"no kernel 'nest'\. Did you mean 'nested'"):
        sass.disassemble(nvrtc.compile_source(SOURCE, "sm_90").cubin, "nest")


def test_one_kernel_can_be_listed_alone():
    cubin = nvrtc.compile_source(SOURCE, "sm_90").cubin
    alone = sass.disassemble(cubin, "nested")
    assert alone in sass.disassemble(cubin) and "NANOSLEEP" in alone and "SHFL" not in alone


def test_a_damaged_cubin_is_reported():
    with pytest.raises(BackendError, match="could not read the cubin"):
        sass.disassemble(b"not a cubin")


def test_nvdisasm_is_found_on_the_path_or_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="pip install nvidia-cuda-nvdisasm"):
        sass.disassemble(b"any")
    tool = tmp_path / "nvdisasm"
    tool.write_text("#!/bin/sh\necho from PATH\n")
    tool.chmod(0o755)
    assert sass.disassemble(b"any") == "from PATH\n"
