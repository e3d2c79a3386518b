"""Expected counts come from the source, or from the addresses in the listing: an instruction takes 16 bytes."""

import importlib.util
import re

import pytest

from opgen.errors import ArgumentError, BackendError
from opgen.runtime import nvrtc, sass

SOURCE = """
extern "C" __global__ void early_exit(float* x, int n) {
    if (threadIdx.x >= n) return;
    x[threadIdx.x] += 1.0f;
}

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

extern "C" __global__ void arms(volatile float* x, int n) {
    if (n > 0) {
        #pragma unroll
        for (int i = 0; i < 12; ++i) x[i];
    } else {
        #pragma unroll
        for (int i = 0; i < 20; ++i) x[i] = 0.0f;
    }
    __syncthreads();
    if (threadIdx.x < n) {
        #pragma unroll
        for (int i = 0; i < 15; ++i) x[threadIdx.x + i];
    }
    __syncthreads();
}

__device__ __noinline__ float cube(float x) { return x * x * x; }
extern "C" __global__ void calls(float* x) { x[0] = cube(cube(x[1])); }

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


def positions(cubin, name, pattern):
    """The positions of the instructions that match."""
    found = re.findall(rf"/\*(\w{{4}})\*/\s+(?:{pattern})", sass.disassemble(cubin, name))
    return [int(address, 16) // 16 for address in found]


def length_to_exit(cubin, name):
    return positions(cubin, name, "EXIT")[0] + 1


def conditional_branches(cubin, name):
    """The position of each conditional branch before the final EXIT, and of its target."""
    text, end = sass.disassemble(cubin, name), length_to_exit(cubin, name)
    for address, label in re.findall(r"/\*(\w{4})\*/\s+(?:@\S+ BRA|BRA\.U ).*\((\S+)\)", text):
        if int(address, 16) // 16 < end:
            yield int(address, 16) // 16, int(re.search(rf"(?s){re.escape(label)}:.*?/\*(\w{{4}})", text)[1], 16) // 16


def loop_lengths(cubin, name):
    loops = sorted((target, at) for at, target in conditional_branches(cubin, name) if target <= at)
    return [end - start + 1 for start, end in loops]


def counts(histogram, opcodes):
    return [histogram[opcode] for opcode in opcodes.split()]


def test_an_early_exit_is_passed_and_padding_is_left_out(cubin):
    histogram = sass.opcode_histogram(cubin, "early_exit")
    assert counts(histogram, "LDG FADD STG EXIT NOP BRA") == [1, 1, 1, 2, 0, 0]
    assert sass.count_instructions(cubin, "early_exit") == histogram.total() == length_to_exit(cubin, "early_exit")


def test_the_slow_paths_of_division_and_roots_are_left_out(cubin):
    skipped = [target - at - 1 for at, target in conditional_branches(cubin, "slow_paths")]  # each jumps over a call
    assert len(skipped) == 3
    assert sass.count_instructions(cubin, "slow_paths") == length_to_exit(cubin, "slow_paths") - sum(skipped)
    for name in ("slow_paths", "wide_division"):
        assert len(positions(cubin, name, "CALL")) >= 3
        assert counts(sass.opcode_histogram(cubin, name), "CALL RET MUFU STG") == [0, 0, 3, 1 + (name != "slow_paths")]


def test_the_inline_reduction_of_huge_angles_is_left_out(cubin):
    at, target = next(conditional_branches(cubin, "sine"))
    assert loop_lengths(cubin, "sine")
    assert sass.count_instructions(cubin, "sine") == length_to_exit(cubin, "sine") - (target - at - 1) < 40


def test_the_fallbacks_for_divergent_shuffles_are_left_out(cubin):
    assert positions(cubin, "shuffles", "BRA.DIV")
    histogram, (lap,) = sass.opcode_histogram(cubin, "shuffles", [10]), loop_lengths(cubin, "shuffles")
    assert counts(histogram, "LDG SHFL CALL") == [10, 11, 0]
    assert histogram.total() == length_to_exit(cubin, "shuffles") + 9 * lap


def test_nested_loops_multiply(cubin):
    outer, inner, last = loop_lengths(cubin, "nested")
    histogram = sass.opcode_histogram(cubin, "nested", [3, 5, 7])
    assert counts(histogram, "STG LDG BAR NANOSLEEP") == [3, 15, 3, 7]
    assert histogram.total() == length_to_exit(cubin, "nested") + 2 * outer + 3 * 4 * inner + 6 * last
    assert counts(sass.opcode_histogram(cubin, "nested", [2, 0, 0]), "STG LDG BAR NANOSLEEP") == [2, 0, 2, 0]


def test_a_long_loop_is_found_however_it_is_left(cubin):
    assert sass.opcode_histogram(cubin, "long_loop", [4])["STG"] == 1200


def test_the_longer_arm_and_guarded_work_are_counted(cubin):
    assert len(positions(cubin, "arms", "LDG")) == 12 + 15
    assert counts(sass.opcode_histogram(cubin, "arms"), "STG LDG BAR") == [20, 15, 2]


def test_a_function_is_counted_at_each_call(cubin):
    assert counts(sass.opcode_histogram(cubin, "calls"), "CALL FMUL RET") == [2, 4, 2]


@pytest.mark.parametrize(
    ("name", "trips", "message"),
    [
        ("nested", [1], "nested has 3 loops in its SASS, starting at 0x00.*but trips has length 1"),
        ("shuffles", [], "has 1 loop in"),
        ("early_exit", [2], "has 0 loops"),
        ("nested", [0, 1, 1], "a loop given 0 always runs"),
        ("nested", [1, -1, 1], "negative"),
        ("nest", [], "no kernel 'nest'. Did you mean 'nested'"),
    ],
)
def test_a_bad_request_says_what_the_cubin_holds(name, trips, message):
    with pytest.raises(ArgumentError, match=message):
        sass.count_instructions(nvrtc.compile_source(SOURCE, "sm_90").cubin, name, trips)


def test_one_kernel_can_be_listed_alone():
    cubin = nvrtc.compile_source(SOURCE, "sm_90").cubin
    alone = sass.disassemble(cubin, "nested")
    assert alone in sass.disassemble(cubin) and "NANOSLEEP" in alone and "SHFL" not in alone
    assert sass.count_loops(cubin, "nested") == 3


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
