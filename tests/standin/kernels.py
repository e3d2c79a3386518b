"""A small CUDA text that both NVRTC and the simulator compile, for tests of the launch path."""

SOURCE = """
#ifndef OPGEN_SIM
template <typename T> __device__ T load(const T* p) { return *p; }
template <typename T> __device__ void store(T* p, T value) { *p = value; }
template <typename T> __device__ T* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char launch_bytes[];
    return reinterpret_cast<T*>(launch_bytes);
}
#endif

extern "C" __global__ void affine(const float* x, float* y, float scale, float shift, long long n) {
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) store(y + i, load(x + i) * scale + shift);
}

// Narrow and wide parameters alternate, so that the layout needs padding.
extern "C" __global__ void echo(int a, long long b, unsigned c, unsigned long long d, float e, double f,
                                unsigned long long* integers, double* reals, int g) {
    if (threadIdx.x > 0) return;
    store(integers + 0, (unsigned long long)a);
    store(integers + 1, (unsigned long long)b);
    store(integers + 2, (unsigned long long)c);
    store(integers + 3, d);
    store(integers + 4, (unsigned long long)g);
    store(reals + 0, (double)e);
    store(reals + 1, f);
}

// Needs 4 * n bytes of dynamic shared memory, beside 1 KB of static.
extern "C" __global__ void reverse(const float* x, float* y, int n) {
    __shared__ int firsts[256];
    float* staged = dynamic_shared<float>();
    store(firsts + threadIdx.x, (int)threadIdx.x);
    for (int i = threadIdx.x; i < n; i += blockDim.x) store(staged + i, load(x + i));
    __syncthreads();
    for (int i = load(firsts + (threadIdx.x ^ 1)); i < n; i += blockDim.x) store(y + i, load(staged + n - 1 - i));
}

extern "C" __global__ void nothing() {}
"""

AFFINE_FORMATS = "PPffq"
REVERSE_FORMATS = "PPi"
ECHO_FORMATS = "iqIQfdPPi"
