"""Small kernels on the device helpers for tensor cores, and checks that take them as twins or as PTX."""

import numpy as np
import ptx
from ptx import tensor_cores
from runtime.simulator.kernels import aligned, fills, reads

from opgen.emit import helpers
from opgen.runtime import simulator
from opgen.runtime.cuda import nvrtc

KERNELS = r"""
extern "C" __global__ void one_mma(const unsigned* x, float* y, int is_f16) {
    unsigned in[10];
    for (int i = 0; i < 10; ++i) in[i] = load(x + threadIdx.x * 10 + i);
    float sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = __uint_as_float(in[6 + i]);
    if (is_f16) mma(sums, sums + 2, in, in + 4, f16());
    else mma(sums, sums + 2, in, in + 4, bf16());
    for (int i = 0; i < 4; ++i) store(y + threadIdx.x * 4 + i, sums[i]);
}

extern "C" __global__ void one_ldmatrix(const bf16* x, unsigned* y, int transposed, int stride) {
    bf16* const row = dynamic_shared<bf16>() + (31 - threadIdx.x) * stride;
    copy_async(row, x + threadIdx.x * 8, threadIdx.x != 5);
    wait_for_copies();
    unsigned out[4];
    if (transposed) load_matrices<true>(out, row);
    else load_matrices<false>(out, row);
    for (int i = 0; i < 4; ++i) store(y + threadIdx.x * 4 + i, out[i]);
}

template <int N> DEVICE void put(float* to) { store(reinterpret_cast<Vec<float, N>*>(to), Vec<float, N>{}); }

extern "C" __global__ void strided(const float*, float* y, int words, int stride, int sharing) {
    float* const own = dynamic_shared<float>() + threadIdx.x / sharing * stride;
    if (threadIdx.x % sharing == 0) words == 1 ? put<1>(own) : words == 2 ? put<2>(own) : put<4>(own);
    __syncthreads();
    store(y + threadIdx.x, load(own));
}

// The sum of a[t] @ b.T over three tiles of 32 x 16. Each bit of `bugs` plants one.
extern "C" __global__ void pipeline(const bf16* x, float* y, int bugs) {
    bf16* const a_tile = dynamic_shared<bf16>();  // 1536 elements
    bf16* const b_tile = reinterpret_cast<bf16*>(dynamic_shared<char>() + 3072);  // 384 elements
    const int row = threadIdx.x / 32 * 16;
    float sums[8] = {};
    load_tile<16, 16, 64>(b_tile + (bugs & 1) * 4, x + (bugs & 2) * 2 + copy_offset(16), 16, 16);  // @copy_b
    load_tile<32, 16, 64>(a_tile + (bugs & 4) * 200, x + 256 + copy_offset(16), 16, 32);  // @first
    for (int tile = 0; tile < 3; ++tile) {
        if (!(bugs & 8) || !tile) wait_for_copies();
        if (!(bugs & 16) || !tile) __syncthreads();
        const int stage = tile % 2, next = bugs & 32 ? stage : 1 - stage;
        const bf16* const left = a_tile + stage * 768 + row * 24 + (bugs & 64) / 16 + (bugs & 128) * 12;
        if (bugs & 256 && threadIdx.x % 2) {
            multiply_tiles<16, 16, 16, KMajor<24>, KMajor<24>>(sums, left, b_tile);  // @odd
        } else {
            multiply_tiles<16, 16, 16, KMajor<24>, KMajor<24>>(sums, left, b_tile);  // @multiply
        }
        const int rows = tile < 2 || bugs & 1024 ? 32 : 0;
        load_tile<32, 16, 64>(a_tile + next * 768, x + 768 + tile * 512 + copy_offset(16), 16, rows);  // @next
    }
    wait_for_copies();  // @last_wait
    if (bugs & 512 && threadIdx.x == 32) sums[0] += load(a_tile + 768).bits;  // @peek
    if (bugs & 2048 && threadIdx.x == 7) return;
    const unsigned zeros[4] = {};
    mma(sums, sums + 4, zeros, zeros, bf16());  // @mma
    for (int i = 0; i < 8; ++i) {
        store(y + (row + threadIdx.x % 32 / 4 + i / 4 * 8) * 16 + i % 4 / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, sums[i]);
    }
}
"""
SOURCE = helpers.joined([*(helper.text for helper in helpers.needed(helpers.words(KERNELS))), KERNELS])
SHARED = 3840


def as_ptx(source=SOURCE):
    return ptx.load(nvrtc.compile_source(source, "sm_80").ptx)


def twins(source=SOURCE):
    return simulator.load(source, checked=True, filename="planted.cu")


def run(module, name, block, x, y, *rest, shared=8192):
    x, args = aligned(x, x.dtype), [y.ctypes.data, *rest]
    buffers = [reads("x", x), fills("y", y)]
    return module.kernel(name).launch_checked(1, block, [x.ctypes.data, *args], buffers, shared, profile=True)


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-8, 9, shape)


def check_mma(module, kind):
    dtype = {"bf16": "bfloat16", "f16": "float16"}[kind]
    matrices = a, b, c = small_integers(16, 16), small_integers(8, 16), small_integers(16, 8)
    layouts, y = tensor_cores.fragments(kind), np.empty((32, 4), np.float32)
    parts = [x.ravel("F")[at].astype(to) for x, at, to in zip(matrices, layouts, (dtype, dtype, "float32"))]
    run(module, "one_mma", 32, np.hstack([part.view(np.uint32) for part in parts]), y, kind == "f16")
    np.testing.assert_array_equal(y, (a @ b.T + c).ravel("F")[layouts[2]])


def check_ldmatrix(module, transposed):
    x, y = np.arange(1, 257, dtype=np.uint16), np.empty((32, 8), np.uint16)
    run(module, "one_ldmatrix", 32, x, y, transposed, 8)
    x[40:48] = 0
    np.testing.assert_array_equal(y, x[tensor_cores.loaded_halves(transposed)])


def check_pipeline(module, bugs=0, shared=SHARED):
    x, y = small_integers(112, 16), np.empty((32, 16), np.float32)
    run(module, "pipeline", 64, x.astype("bfloat16"), y, bugs, shared=shared)
    np.testing.assert_array_equal(y, x[16:].reshape(3, 32, 16).sum(0) @ x[:16].T)
