"""The simulator, on small hand-written kernels. A comment `// @mark` names a line that a report must cite."""

import math
import mmap
import os
import struct
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest

from opgen import options
from opgen.errors import ArgumentError, BackendError, CheckError
from opgen.runtime import host_compiler, simulator, store
from opgen.runtime.simulator import Buffer

SOURCE = r"""
template <class T, int N> struct alignas(sizeof(T) * N) Vec { T v[N]; };
#define INDEX (blockIdx.x * (long long)blockDim.x + threadIdx.x)

template <int WARPS, class T> __device__ __forceinline__ T block_sum(T x, bool synced = true) {
    __shared__ T partial[WARPS];  // the words __shared__ float in_a_comment[2]; mean nothing here
#pragma unroll
    for (int mask = 16; mask; mask >>= 1) x += __shfl_xor_sync(~0u, x, mask);
    if (threadIdx.x % 32 == 0) store(partial + threadIdx.x / 32, x);
    if (synced) __syncthreads();
    T total = 0;
    for (int warp = 0; warp < WARPS; ++warp) total += load(partial + warp);  // @sum
    return total;
}
extern "C" __global__ void __launch_bounds__(1024) sums(const int* __restrict__ x, double* y) {
    const int linux = load(x + INDEX), unix = block_sum<32>(linux);
    store(y + INDEX, unix + block_sum<32>(0.5 * linux));
}
template <class T> __device__ void shuffles(const T* x, T* y, int lane, int width) {
    store(y + INDEX * 2, __shfl_sync(~0u, load(x + INDEX), lane + threadIdx.x, width));
    store(y + INDEX * 2 + 1, __shfl_xor_sync(~0u, load(x + INDEX), lane, width));
}
SHUFFLES
extern "C" __global__ void votes(const int* x, unsigned* y, bool halves) {
    const int v = load(x + INDEX);
    const unsigned mask = !halves ? ~0u : threadIdx.x & 16 ? 0xffff0000u : 0xffffu;
    store(y + INDEX * 8, Vec<unsigned, 8>{{
        __ballot_sync(mask, v & 2), (unsigned)__any_sync(mask, v > 2), (unsigned)__all_sync(mask, v < 3),
        __match_any_sync(mask, v), (unsigned)__reduce_max_sync(mask, v), __reduce_max_sync(mask, (unsigned)v)}});
}
struct Pair { double scale; int shift; };
extern "C" __global__ void echo(double* y, int i, long long q, unsigned u, float f, unsigned long long big, double d,
                                const __grid_constant__ Pair pair) {
    if (INDEX == 0) store(y, Vec<double, 8>{{1. * i, 1. * q, 1. * u, f, 1. * big, d, pair.scale, 1. * pair.shift}});
}
extern "C" __global__ void local_array(int* y, int at) {
    int large[20000];
    for (int i = 0; i < 20000; ++i) store(large + i, i + (int)threadIdx.x);
    __syncthreads();
    store(y + INDEX, large[at]);
}

extern "C" __global__ void __launch_bounds__(128) copy(const float* x, float* y, long long stride, int count) {
    if (INDEX >= count) return;
    const float value = load(x + INDEX * stride);  // @read
    store(y + INDEX, value);  // @write
}
extern "C" __global__ void wide_copy(const float* x, float* y) {
    store(y + INDEX * 4, load<4>(x + INDEX * 4));  // @wide
}
extern "C" __global__ void passes(const float* x, const float* weight, float* y, int count) {
    float total = 0;
    for (int pass = 0; pass < count; ++pass) {
        next_pass();
        total += load(x + INDEX) * load(x + blockIdx.x * blockDim.x) * load(weight + threadIdx.x);
        store(y + INDEX, total);
    }
}

// Each of these is correct unless `bug` is set.
#define PLANTED const float* x, float* y, bool bug
extern "C" __global__ void past_the_end(PLANTED) {
    store(y + INDEX, load(x + INDEX + bug));  // @past_the_end
}
extern "C" __global__ void past_shared(PLANTED) {
    __shared__ float first[64], second[2][32];
    store(second[0] + threadIdx.x, 0.0f);
    store(first + threadIdx.x + bug, 0.0f);  // @past_shared
    store(y + INDEX, 0.0f);
}
extern "C" __global__ void misaligned_shared(PLANTED) {
    __shared__ __align__(8) float aligned[128];
    __shared__ float plain[128];
    store((bug ? plain : aligned) + threadIdx.x * 2, Vec<float, 2>{});  // @misaligned_shared
    store(y + INDEX, 0.0f);
}
extern "C" __global__ void unwritten(PLANTED) {  // @unwritten
    store((short*)(y + INDEX), (short)0);
    if (!bug || INDEX != 70) store((short*)(y + INDEX) + 1, (short)0);
}
extern "C" __global__ void accumulates(PLANTED) {
    if (!bug) store(y + INDEX, 0.0f);
    store(y + INDEX, load(y + INDEX) + 1);  // @accumulates
}
extern "C" __global__ void stale_shared(PLANTED) {
    __shared__ float tile[64];
    if (!bug || blockIdx.x == 0) store(tile + threadIdx.x, 0.0f);
    store(y + INDEX, load(tile + threadIdx.x));  // @stale_shared
}
extern "C" __global__ void no_barrier(PLANTED) {
    store(y + INDEX, block_sum<2>(load(x + INDEX), !bug));
}
extern "C" __global__ void no_second_barrier(PLANTED) {
    __shared__ float total;
    if (threadIdx.x == 63) store(&total, 1.0f);
    __syncthreads();
    store(y + INDEX, load(&total));  // @reuse_load
    if (bug) __syncwarp(); else __syncthreads();
    if (threadIdx.x == 63) store(&total, 2.0f);  // @reuse_store
}
extern "C" __global__ void no_warp_sync(PLANTED) {
    __shared__ float tile[64];
    store(tile + threadIdx.x, 0.0f);  // @tile_store
    if (bug) __shfl_xor_sync(~0u, 0, 1); else __syncwarp();
    store(y + INDEX, load(tile + (threadIdx.x ^ 1)));  // @tile_load
}
extern "C" __global__ void half_warp_sync(PLANTED) {
    store(y + INDEX, 0.0f);  // @half_store
    __syncwarp(threadIdx.x & 16 ? 0xffff0000u : 0xffffu);
    load(y + (INDEX ^ (bug ? 16 : 8)));  // @half_load
}
extern "C" __global__ void patches(PLANTED) {
    if (threadIdx.x < 16) store(y + blockIdx.x * 64 + threadIdx.x * 4, Vec<float, 4>{});  // @dense
    if (!bug) __syncthreads();
    if (threadIdx.x == 40) store(y + blockIdx.x * 64 + 5, 1.0f);  // @patch
}
extern "C" __global__ void across_blocks(PLANTED) {
    store(y + INDEX, 0.0f);  // @block_store
    __syncthreads();
    load(y + (bug ? threadIdx.x : INDEX ^ 32));  // @block_load
}
extern "C" __global__ void divergent_shuffle(PLANTED) {
    store(y + INDEX, 0.0f);
    if (!bug || INDEX != 101) __shfl_xor_sync(~0u, 0, 1);  // @divergent_shuffle
}
extern "C" __global__ void two_votes(PLANTED) {
    store(y + INDEX, 0.0f);
    if (threadIdx.x & (bug ? 1 : 32)) __any_sync(~0u, 1);  // @odd_vote
    else __any_sync(~0u, 0);  // @even_vote
}
extern "C" __global__ void source_outside_mask(PLANTED) {
    store(y + INDEX, 0.0f);
    if (threadIdx.x < 16) __shfl_sync(0xffffu, 0, bug ? 16 : 15);  // @source_outside_mask
}
extern "C" __global__ void lane_outside_mask(PLANTED) {
    store(y + INDEX, 0.0f);
    if (threadIdx.x < 16 + bug) __syncwarp(0xffffu);  // @lane_outside_mask
}
extern "C" __global__ void divergent_barrier(PLANTED) {
    store(y + INDEX, 0.0f);
    if (!bug || threadIdx.x < 32) __syncthreads();  // @divergent_barrier
}
extern "C" __global__ void too_much_shared(PLANTED) {
    __shared__ float all[12 * 1024];
    if (bug) { __shared__ char more[1]; }  // @too_much_shared
    store(y + INDEX, 0.0f);
}
"""
C_TYPES = {"i4": "int", "u4": "unsigned", "f4": "float", "f8": "double", "i8": "long long", "u8": "unsigned long long"}
SOURCE = SOURCE.replace(
    "SHUFFLES",
    "".join(
        f'extern "C" __global__ void shuffles_{name}(const {T}* x, {T}* y, int l, int w) {{ shuffles(x, y, l, w); }}'
        for name, T in C_TYPES.items()
    ),
)


def aligned(values: Any, dtype: Any = np.float32) -> np.ndarray:
    values = np.asarray(values, dtype)
    raw = np.empty(values.nbytes + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(dtype).reshape(values.shape)
    array[...] = values
    return array


def kernel(name: str) -> simulator.Kernel:
    return simulator.load(SOURCE, checked=True, filename="planted.cu").kernel(name)


def reads(name: str, array: np.ndarray) -> Buffer:
    return Buffer(name, array.ctypes.data, array.nbytes)


def fills(name: str, array: np.ndarray) -> Buffer:
    return Buffer(name, array.ctypes.data, array.nbytes, writable=True, must_write=True)


def run(name: str, grid: int, block: int, x: np.ndarray, y: np.ndarray, *rest: int) -> simulator.Traffic:
    args, buffers = [x.ctypes.data, y.ctypes.data, *rest], [reads("x", x), fills("y", y)]
    traffic = kernel(name).launch_checked(grid, block, args, buffers, profile=True)
    assert traffic is not None
    return traffic


def assert_cites(error: pytest.ExceptionInfo[CheckError], marks: Sequence[str], words: str) -> None:
    """The message cites and quotes the lines that end in these marks, in this order, and no others."""
    message, lines = str(error.value).splitlines(), SOURCE.splitlines()
    assert words in message[0]
    assert len(message) == 2 * len(marks)
    for mark, heading, quote in zip(marks, message[::2], message[1::2]):
        (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"@{mark}")]
        assert heading.startswith(f"planted.cu:{number}: ")
        assert quote.strip() == lines[number - 1].strip()


def check_sums(sums: simulator.Kernel, grid: int, seed: int = 0) -> None:
    x, y = np.random.default_rng(seed).integers(-99, 99, (grid, 1024), np.int32), np.zeros((grid, 1024))
    sums.launch(grid, 1024, [x.ctypes.data, y.ctypes.data])
    assert (y == 1.5 * x.sum(axis=1, keepdims=True)).all()


# Execution


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("grid", [1, 101])
def test_shared_memory_and_barriers(checked: bool, grid: int) -> None:
    check_sums(simulator.load(SOURCE, checked=checked, filename="planted.cu").kernel("sums"), grid)


@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize(("operand", "width"), [(5, 32), (37, 32), (3, 8), (9, 8), (1, 1)])
def test_shuffles(dtype: str, operand: int, width: int) -> None:
    x = aligned(np.frombuffer(np.random.default_rng(0).bytes(128 * int(dtype[1])), dtype), dtype)
    y = aligned(np.zeros((128, 2)), dtype)
    run(f"shuffles_{dtype}", 2, 64, x, y, operand, width)
    thread = np.arange(128)
    partner = thread ^ operand % 32
    indexed = thread // width * width + (thread + operand) % width
    flipped = np.where(partner // width > thread // width, thread, partner)
    assert y.tobytes() == x[np.stack([indexed, flipped], axis=1)].tobytes()


@pytest.mark.parametrize("lanes", [32, 16])
def test_votes_matches_and_reductions(lanes: int) -> None:
    x = aligned(np.random.default_rng(0).integers(-2, 4, 128) - np.repeat([0, 9, 0, 1], 32), np.int32)
    y = aligned(np.zeros((128, 8)), np.uint32)
    run("votes", 2, 64, x, y, lanes == 16)
    for thread, found in enumerate(y):
        group = np.arange(lanes) + thread // lanes * lanes
        v, bits = x[group], 1 << group % 32
        votes = [bits[v & 2 != 0].sum(), (v > 2).any(), (v < 3).all(), bits[v == x[thread]].sum()]
        assert found[:6].tolist() == [*votes, int(v.max()) % 2**32, v.view(np.uint32).max()]


def test_arguments_follow_the_real_signature() -> None:
    echo, y, pair = kernel("echo"), aligned(np.zeros(8), np.float64), struct.pack("di4x", 0.25, -7)
    assert (echo.formats, echo.sizes) == ("PiqIfQds", (8, 4, 8, 4, 4, 8, 8, 16))
    values = [y.ctypes.data, -1, -(2**40), 2**32 - 1, 1.5, 2**63, 0.1]
    echo.launch(1, 32, [*values, pair])
    assert y.tolist() == [*values[1:], 0.25, -7]
    y[:] = 0
    packed = [*(struct.pack(code, value) for code, value in zip(echo.formats, values)), pair]
    echo.launch_packed(1, 32, packed)
    assert y.tolist() == [*values[1:], 0.25, -7]
    with pytest.raises(CheckError, match="out-of-bounds 64-byte store"):
        echo.launch_packed(1, 32, packed, [fills("y", y[:7])])
    with pytest.raises(ArgumentError, match=r"Argument 1 of echo .* takes 4 bytes, not 8"):
        echo.launch_packed(1, 32, [packed[0], bytes(8), *packed[2:]])
    with pytest.raises(ArgumentError, match=r"Argument 7 of echo .* takes 16 bytes, not 12"):
        echo.launch(1, 32, [*values, pair[:12]])


@pytest.mark.parametrize(
    ("grid", "block", "args", "words"),
    [
        (1, 32, [0, 0, 1], "takes 4 arguments"),
        (1, 32, [0, 0, 1, 2**31], "Argument 3 of copy"),
        (1, 32, [0, 0, 1.5, 0], "Argument 2 of copy"),
        (0, 32, [0, 0, 1, 0], "grid of copy"),
        (2**31, 32, [0, 0, 1, 0], "grid of copy"),
        (1, 33, [0, 0, 1, 0], "multiple of 32"),
        (1, 256, [0, 0, 1, 0], "up to 128"),
    ],
)
def test_a_bad_launch_is_refused(grid: int, block: int, args: list[int], words: str) -> None:
    with pytest.raises(ArgumentError, match=words):
        kernel("copy").launch(grid, block, args)


def test_large_local_arrays() -> None:
    y = np.zeros(64, np.int32)
    kernel("local_array").launch_checked(1, 64, [y.ctypes.data, 19999], [fills("y", y)])
    assert (y == 19999 + np.arange(64)).all()


def test_several_threads_at_once() -> None:
    def work(seed: int) -> None:
        check_sums(kernel("sums"), 12, seed)
        test_a_planted_bug_is_caught("no_warp_sync", *PLANTED["no_warp_sync"])

    kernel("sums")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_a_second_process_compiles_nothing_and_may_fork(tmp_path: Path) -> None:
    with options.config(cache_dir=tmp_path):
        simulator._runtime.cache_clear()
        simulator.Module(host_compiler.require(), SOURCE, False, "planted.cu")
    script = """if True:
        import ctypes, os, signal, sys
        from opgen.runtime import simulator, store
        sums = simulator.load(sys.stdin.read()).kernel("sums")
        def launch():
            x, y = (ctypes.c_int * 40960)(*[2] * 40960), (ctypes.c_double * 40960)()
            sums.launch(40, 1024, [ctypes.addressof(x), ctypes.addressof(y)])
            print(set(y), store.cache_info().compiles, flush=True)
        launch()
        if os.fork():
            os.wait()
        else:
            signal.alarm(20)
            launch()
    """
    environment = {**os.environ, "OPGEN_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], input=SOURCE, env=environment, text=True)
    assert printed == "{3072.0} 0\n" * 2


def test_the_portable_context_switch(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CXX", " ".join([*host_compiler.require().command, "-DSIMT_PORTABLE"]))
    check_sums(kernel("sums"), 20)
    test_a_planted_bug_is_caught("divergent_shuffle", *PLANTED["divergent_shuffle"])


# Loading


def test_loading_is_memoised_and_needs_no_cache_folder(tmp_path: Path) -> None:
    text = 'extern "C" __global__ void seven(int* y, float f) { if (threadIdx.x == 0) store(y, f > 1e38f ? 7 : 0); }'
    (tmp_path / "file").touch()
    with options.config(cache_dir=tmp_path / "file" / "cache"):
        module, before, y = simulator.load(text), store.cache_info(), np.zeros(1, np.int32)
        assert simulator.load(text) is module and store.cache_info() == before
    module.kernel("seven").launch(1, 32, [y.ctypes.data, 1e300])
    assert y[0] == 7
    with pytest.raises(ArgumentError, match="Did you mean 'seven'"):
        module.kernel("sevn")
    with pytest.raises(ArgumentError, match="checked=True"):
        module.kernel("seven").launch_checked(1, 32, [0, 0], [])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("misspelt = 1;", r"broken.cu:3:.*misspelt"),
        ("extern __shared__ float tile[];", "broken.cu:3:.* only through dynamic_shared"),
        ("volatile char large[300000]; large[threadIdx.x] = 1;", "frame"),
    ],
)
def test_a_text_that_cannot_be_built(body: str, words: str) -> None:
    with pytest.raises(BackendError, match=words):
        simulator.load(f'/* two\nlines */ extern "C" __global__ void f() {{\n{body}\n}}', filename="broken.cu")


@pytest.mark.parametrize(("variable", "words"), [("PATH", "Install g"), ("CXX", "CXX=.* is not a program")])
def test_no_compiler(monkeypatch: pytest.MonkeyPatch, tmp_path: Path, variable: str, words: str) -> None:
    assert simulator.available()
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert not simulator.available()
    with pytest.raises(BackendError, match=words):
        simulator.load(SOURCE)


# The sanitizer

PLANTED = {
    "past_the_end": (["past_the_end"], "block 1, thread 63: out-of-bounds 4-byte load at byte 512 of `x`"),
    "past_shared": (["past_shared"], "thread 63: out-of-bounds 4-byte store at byte 256 of shared `first`"),
    "misaligned_shared": (["misaligned_shared"], "misaligned 8-byte store at byte 0 of shared `plain`"),
    "unwritten": (["unwritten"], "no thread stored byte 282 of `y`"),
    "accumulates": (["accumulates"], "uninitialized 4-byte load at byte 0 of `y`"),
    "stale_shared": (["stale_shared"], "block 1, thread 0: uninitialized 4-byte load at byte 0 of shared `tile`"),
    "no_barrier": (["sum"], "of shared `partial` (8 bytes). No store to these bytes comes before it"),
    "no_second_barrier": (["reuse_store", "reuse_load"], "no __syncthreads() lies between them"),
    "no_warp_sync": (["tile_load", "tile_store"], "no __syncwarp() lies between them"),
    "half_warp_sync": (["half_load", "half_store"], "block 0, thread 16: no __syncwarp()"),
    "patches": (["patch", "dense"], "thread 40: racing 4-byte store at byte 20 of `y`"),
    "across_blocks": (["block_load", "block_store"], "block 0, thread 0: nothing can order two blocks"),
    "divergent_shuffle": (["divergent_shuffle"], "block 1, thread 32: divergent shuffle: thread 37 has returned"),
    "two_votes": (["even_vote", "odd_vote"], "divergent vote: thread 1 waits at another call"),
    "source_outside_mask": (["source_outside_mask"], "reads lane 16, which is not in the mask 0x0000ffff"),
    "lane_outside_mask": (["lane_outside_mask"], "lane 16 takes part, but is not in its own mask"),
    "divergent_barrier": (["divergent_barrier"], "divergent __syncthreads(): thread 32 has returned"),
    "too_much_shared": (["too_much_shared"], "with `more` a block has 49153 bytes"),
}


@pytest.mark.parametrize(("name", "marks", "words"), [(name, *rest) for name, rest in PLANTED.items()], ids=PLANTED)
def test_a_planted_bug_is_caught(name: str, marks: list[str], words: str) -> None:
    x, y = aligned(np.ones(192)), aligned(np.zeros(192))
    with pytest.raises(CheckError) as error:
        run(name, 2, 64, x[:128], y[:128], True)
    assert_cites(error, marks, words)
    run(name, 2, 64, x[:128], y[:128], False)


def test_a_plain_launch_reports_divergence_instead_of_hanging() -> None:
    y = np.zeros(64 * 500, np.float32)
    with pytest.raises(CheckError) as error:
        kernel("divergent_shuffle").launch(500, 64, [0, y.ctypes.data, True])
    assert_cites(error, *PLANTED["divergent_shuffle"])


def test_a_misaligned_vector() -> None:
    with pytest.raises(CheckError) as error:
        run("wide_copy", 1, 32, aligned(np.zeros(130))[2:], aligned(np.zeros(128)))
    assert_cites(error, ["wide"], "misaligned 16-byte load at byte 0 of `x`")


def test_a_store_to_an_input() -> None:
    x, y = np.ones(32, np.float32), np.zeros(32, np.float32)
    with pytest.raises(CheckError) as error:
        kernel("copy").launch_checked(1, 32, [x.ctypes.data, y.ctypes.data, 1, 32], [reads("x", x), reads("y", y)])
    assert_cites(error, ["write"], "of `y` (128 bytes). The buffer is not writable")
    assert not y.any()


def test_overlapping_buffers() -> None:
    x = aligned(np.arange(65))
    run("copy", 2, 32, x[:64], x[:64], 1, 64)
    with pytest.raises(CheckError) as error:
        run("copy", 2, 32, x[1:], x[:64], 1, 64)
    assert_cites(error, ["write", "read"], "racing 4-byte store at byte 4 of `y`")


def test_offsets_past_32_bits() -> None:
    x, y = np.frombuffer(mmap.mmap(-1, 2**32 + 2**20), np.float32), np.zeros(2, np.float32)
    x[2**30 + 1] = 7
    args, whole = [x.ctypes.data, y.ctypes.data, 2**30 + 1, 2], reads("x", x)._replace(writable=True)
    kernel("copy").launch_checked(1, 32, args, [whole, fills("y", y)], profile=True)
    assert y.tolist() == [0, 7]
    with pytest.raises(CheckError, match=f"out-of-bounds 4-byte load at byte {2**32 + 4} of `x`"):
        kernel("copy").launch_checked(1, 32, args, [reads("x", x[: 2**30 + 1]), fills("y", y)])


# The profiler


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


# Arithmetic

UNARY = "exp exp2 expm1 log log2 log1p sqrt rsqrt tanh erf erfc sin cos sinpi cospi fabs floor ceil rint trunc"
BINARY = "fmod pow fmax fmin copysign"
EXPRESSIONS = [
    *(f"{name}{suffix}(a)" for name in UNARY.split() for suffix in ("", "f")),
    *(f"{name}{suffix}(a, b)" for name in BINARY.split() for suffix in ("", "f")),
    *(
        f"{name}(a)"
        for name in ("ex2", "lg2", "rcp", "rsq", "__saturatef", "unpack_f16", "double_to_f16", "double_to_bf16")
    ),
    *(f"{name}(a, b)" for name in ("max_nan", "min_nan", "pack_f16", "pack_bf16", "__umulhi")),
    *(f"{name}(a)" for name in ("__float2ll_rz", "__double2ll_rz", "__popc", "__ffs", "__clz")),
    "fmaf(a, a, b)",
    "float(a) * float(a) + float(b)",
    "__byte_perm(0x33221100, 0x77665544, a)",
    "min(int(a), int(b)) + 10 * max((long long)a, (long long)b) + 100 * abs(int(a))",
]
ARITHMETIC = f"""
extern "C" __global__ void evaluate(int which, const double* as, const double* bs, double* y, int count) {{
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const double a = as[i], b = bs[i];
    switch (which) {{ {" ".join(f"case {n}: y[i] = {text}; break;" for n, text in enumerate(EXPRESSIONS))} }}
}}"""


def evaluate(expression: str, a: Any, b: Any = 0) -> np.ndarray:
    a, b = (np.array(side, np.float64) for side in np.broadcast_arrays(a, b))
    y = np.zeros_like(a)
    args = [EXPRESSIONS.index(expression), a.ctypes.data, b.ctypes.data, y.ctypes.data, y.size]
    simulator.load(ARITHMETIC).kernel("evaluate").launch(y.size // 256 + 1, 256, args)
    return y


def assert_same(found: Any, expected: Any) -> None:
    """Equal, in the sign of zero too. Any NaN matches any other."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[found == 0].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_conversions(name: str, dtype: Any) -> None:
    every = np.arange(2**16, dtype=np.uint16)
    assert_same(evaluate("unpack_f16(a)", every), every.view(np.float16))
    values = every.view(dtype).astype(np.float64)
    top = int(np.argmax(np.isinf(values)))
    ties = (values[:top] + np.append(values[1:top], 2 * values[top - 1] - values[top - 2])) / 2
    anything = np.random.default_rng(0).integers(0, 2**32, 10**5, np.uint32).view(np.float32)
    x = np.concatenate([values, ties, -ties, anything]).astype(np.float32)
    packed = evaluate(f"pack_{name}(a, b)", x, x[::-1]).astype(np.uint32).view(dtype)
    assert_same(packed[::2], x.astype(dtype))
    assert_same(packed[1::2], x[::-1].astype(dtype))
    assert_same(evaluate(f"double_to_{name}(a)", x).astype(np.uint16).view(dtype), x.astype(dtype))
    # Rounding through float32 would turn each of these into a tie.
    assert_same(evaluate(f"double_to_{name}(a)", np.nextafter(ties, 0)), every[:top])
    assert_same(evaluate(f"double_to_{name}(a)", np.nextafter(ties, np.inf)), every[1 : top + 1])
    assert_same(evaluate(f"double_to_{name}(a)", [5e-324, -1e-300, 1e300]), [0, 0x8000, top])


@pytest.mark.parametrize(("name", "ulps"), [("ex2", 2), ("rcp", 1), ("rsq", 2), ("lg2", 2)])
def test_approximate_instructions_err_as_documented(name: str, ulps: int) -> None:
    x = np.random.default_rng(0).uniform(2, 120, 50_000).astype(np.float32).astype(np.float64)
    exact = {"ex2": np.exp2(x), "rcp": 1 / x, "rsq": x**-0.5, "lg2": np.log2(x)}[name]
    error = (evaluate(f"{name}(a)", x) - exact) / np.spacing(exact.astype(np.float32))
    assert 0.9 * ulps < np.abs(error).max() <= ulps
    assert abs(error.mean()) < 0.05


def test_approximate_instructions_at_special_values() -> None:
    whole, inf, nan, denormal = np.arange(-126, 127), np.inf, np.nan, 1e-39
    assert_same(evaluate("ex2(a)", whole), 2.0**whole)
    assert_same(evaluate("rcp(a)", 2.0**whole), 2.0**-whole)
    assert_same(evaluate("lg2(a)", 2.0**whole), whole)
    assert_same(evaluate("ex2(a)", [-inf, inf, nan, -126.5, 128, denormal]), [0, inf, nan, 0, inf, 1])
    assert_same(evaluate("rcp(a)", [0, -denormal, -inf, 2e38, nan]), [inf, -inf, -0.0, 0, nan])
    assert_same(evaluate("rsq(a)", [0, -0.0, denormal, inf, -1, 4]), [inf, -inf, inf, 0, nan, 0.5])
    assert_same(evaluate("lg2(a)", [0, -denormal, inf, -1, -3, nan]), [-inf, -inf, inf, nan, nan, nan])
    assert evaluate("ex2(a)", -np.logspace(-10, -5, 1000)).max() == 1
    near_one = 1 + np.arange(-999, 999) * 2.0**-23
    assert 2**-23 < np.abs(evaluate("lg2(a)", near_one) - np.log2(near_one)).max() <= 2**-22


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_math_functions(name: str) -> None:
    own = {
        "rsqrt": lambda x: x**-0.5,
        "erf": np.vectorize(math.erf),
        "erfc": np.vectorize(math.erfc),
        "sinpi": lambda x: np.sin(np.pi * x),
        "cospi": lambda x: np.cos(np.pi * x),
    }
    operands = [np.arange(-40, 41) / 8, np.arange(81) % 5 - 2.0][: 2 if name in BINARY.split() else 1]
    with np.errstate(all="ignore"):
        expected = (own.get(name) or getattr(np, name))(*operands)
    call = "(a, b)" if len(operands) == 2 else "(a)"
    np.testing.assert_allclose(evaluate(name + call, *operands), expected, rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(evaluate(f"{name}f{call}", *operands), expected, rtol=3e-7, atol=1e-14)


def test_extremes_and_fused_multiply_add() -> None:
    a, b = [0.0, -0.0, np.nan, 1, 2], [-0.0, 0.0, 1, np.nan, 3]
    assert_same(evaluate("max_nan(a, b)", a, b), [0.0, 0.0, np.nan, np.nan, 3])
    assert_same(evaluate("min_nan(a, b)", a, b), [-0.0, -0.0, np.nan, np.nan, 2])
    assert_same(evaluate("fmaxf(a, b)", a, b), [0.0, 0.0, 1, 1, 3])
    assert_same(evaluate("fminf(a, b)", a, b), [-0.0, -0.0, 1, 1, 2])
    outside = [np.nan, -np.inf, -2, -0.0, 0.25, 1, 1.5, np.inf]
    assert_same(evaluate("__saturatef(a)", outside), [0.0, 0.0, 0.0, 0.0, 0.25, 1, 1, 1])
    assert_same(evaluate("fmaf(a, a, b)", [1 + 2**-12], -1), [2**-11 + 2**-24])
    assert_same(evaluate("float(a) * float(a) + float(b)", [1 + 2**-12], -1), [2**-11])


def test_integer_intrinsics() -> None:
    for name in ("__float2ll_rz(a)", "__double2ll_rz(a)"):
        assert_same(evaluate(name, [-1.9, 2**40, 1e30, -np.inf, np.nan]), [-1, 2**40, 2.0**63, -(2.0**63), -(2.0**63)])
    assert_same(evaluate("__popc(a)", [0, 12, 2**32 - 1]), [0, 2, 32])
    assert_same(evaluate("__ffs(a)", [0, 12, -(2**31)]), [0, 3, 32])
    assert_same(evaluate("__clz(a)", [0, 12, -1]), [32, 28, 0])
    assert_same(evaluate("__umulhi(a, b)", [2**32 - 1], 2**32 - 1), [2**32 - 2])
    assert_same(evaluate("__byte_perm(0x33221100, 0x77665544, a)", [0x7610, 0x0347]), [0x77661100, 0x00334477])
    assert_same(evaluate(EXPRESSIONS[-1], [-3], 2), [317])
