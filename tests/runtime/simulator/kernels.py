"""Small kernels for the simulator's tests. A comment `// @mark` names a line that a report must cite."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest

from opgen.errors import CheckError
from opgen.runtime import simulator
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
extern "C" __global__ void other_group(PLANTED) {
    __shared__ float tile[64];
    store(tile + threadIdx.x, 0.0f);
    __syncthreads();
    for (int turn = 0; turn < 1 + threadIdx.x / 32; ++turn) {
        sync_group<32>();
        store(tile + threadIdx.x, 1.0f);  // @group_store
        sync_group<32>();
        store(y + INDEX, load(tile + (threadIdx.x ^ (bug ? 32 : 1))));  // @group_load
    }
}
extern "C" __global__ void divergent_group(PLANTED) {
    store(y + INDEX, 0.0f);
    if (!bug || threadIdx.x < 32) sync_group<64>();  // @divergent_group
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
    "other_group": (["group_store", "group_load"], "thread 32: racing 4-byte store at byte 128 of shared `tile`"),
    "divergent_group": (["divergent_group"], "divergent sync_group(): thread 32 has returned"),
    "too_much_shared": (["too_much_shared"], "with `more` a block has 49153 bytes"),
}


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


def assert_cites(
    error: pytest.ExceptionInfo[CheckError], marks: Sequence[str], words: str, source: str = SOURCE
) -> None:
    """The message cites and quotes the lines that end in these marks, in this order, and no others."""
    message, lines = str(error.value).splitlines(), source.splitlines()
    assert words in message[0]
    assert len(message) == 2 * len(marks)
    for mark, heading, quote in zip(marks, message[::2], message[1::2]):
        (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"@{mark}")]
        assert heading.startswith(f"planted.cu:{number}: ")
        assert quote.strip() == lines[number - 1].strip()


def assert_caught(name: str) -> None:
    """The kernel `name` is refused with its bug, as `PLANTED` says, and passes without."""
    x, y = aligned(np.ones(192)), aligned(np.zeros(192))
    with pytest.raises(CheckError) as error:
        run(name, 2, 64, x[:128], y[:128], True)
    assert_cites(error, *PLANTED[name])
    run(name, 2, 64, x[:128], y[:128], False)
