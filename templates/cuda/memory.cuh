// Storage types, and every access to memory.

//@ DEVICE
#define DEVICE __device__ __forceinline__

//@ UNROLL
#define UNROLL _Pragma("unroll")

//@ NO_UNROLL
#define NO_UNROLL _Pragma("unroll 1")

//@ bf16
struct bf16 { unsigned short bits; };

//@ f16
struct f16 { unsigned short bits; };

//@ Vec
template <class T, int N> struct alignas(sizeof(T) * N) Vec { T v[N]; };

//@ load
template <class T> DEVICE T load(const T* p) { return *p; }

//@ store
template <class T> DEVICE void store(T* p, T value) { *p = value; }

//@ load_vec
template <int N, class T> DEVICE Vec<T, N> load_vec(const T* p) { return load(reinterpret_cast<const Vec<T, N>*>(p)); }

//@ store_vec
template <class T, int N> DEVICE void store_vec(T* p, Vec<T, N> v) { store(reinterpret_cast<Vec<T, N>*>(p), v); }

//@ unpack_f16
DEVICE float unpack_f16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

//@ pack_bf16
DEVICE unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

//@ pack_f16
DEVICE unsigned pack_f16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

//@ double_to_f16
DEVICE unsigned short double_to_f16(double x) {
    unsigned short bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
    return bits;
}

//@ double_to_bf16
DEVICE unsigned short double_to_bf16(double x) {
    const float nearer_zero = __double2float_rz(x);  // then made odd if inexact, so that two roundings equal one
    return pack_bf16(__uint_as_float(__float_as_uint(nearer_zero) | (nearer_zero != x)), 0.0f);
}

//@ to_float & bf16
DEVICE float to_float(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

//@ to_float & f16
DEVICE float to_float(f16 x) { return unpack_f16(x.bits); }

//@ round_to
template <class S, class T> DEVICE S round_to(T x) { return S(x); }

//@ round_to & bf16 float
template <> DEVICE bf16 round_to<bf16>(float x) { return {(unsigned short)pack_bf16(x, 0.0f)}; }

//@ round_to & f16 float
template <> DEVICE f16 round_to<f16>(float x) { return {(unsigned short)pack_f16(x, 0.0f)}; }

//@ round_to & bf16 double
template <> DEVICE bf16 round_to<bf16>(double x) { return {double_to_bf16(x)}; }

//@ round_to & f16 double
template <> DEVICE f16 round_to<f16>(double x) { return {double_to_f16(x)}; }

//@ load_vector
// N neighbouring elements into registers, in loads of up to 16 bytes. Recursion compiles sooner than nested loops.
template <int N, class T, class S> DEVICE void load_vector(T* to, const S* from) {
    constexpr int WIDTH = N * sizeof(S) > 16 ? 16 / sizeof(S) : N;
    const Vec<S, WIDTH> loaded = load_vec<WIDTH>(from);
    UNROLL for (int i = 0; i < WIDTH; ++i) to[i] = loaded.v[i];
    if constexpr (N > WIDTH) load_vector<N - WIDTH>(to + WIDTH, from + WIDTH);
}

//@ unpack & bf16
template <int N, class T> DEVICE void unpack(T* to, const unsigned* pairs, bf16) {
    UNROLL for (int i = 0; i < N; ++i) to[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
}

//@ unpack & f16
template <int N, class T> DEVICE void unpack(T* to, const unsigned* pairs, f16) {
    UNROLL for (int i = 0; i < N; ++i) to[i] = unpack_f16(pairs[i / 2] >> 16 * (i % 2));
}

//@ load_halves
template <int N, class T, class S> DEVICE void load_halves(T* to, const S* from) {
    constexpr int WIDTH = N > 8 ? 8 : N;
    const Vec<unsigned, WIDTH / 2> pairs = load_vec<WIDTH / 2>(reinterpret_cast<const unsigned*>(from));
    unpack<WIDTH>(to, pairs.v, S());
    if constexpr (N > WIDTH) load_halves<N - WIDTH>(to + WIDTH, from + WIDTH);
}

//@ load_vector & bf16
template <int N, class T> DEVICE void load_vector(T* to, const bf16* from) { load_halves<N>(to, from); }

//@ load_vector & f16
template <int N, class T> DEVICE void load_vector(T* to, const f16* from) { load_halves<N>(to, from); }

//@ keep_unpacked
// Left to itself, the compiler unpacks these again in every iteration of the loop that reads them.
template <int N> DEVICE void keep_unpacked(float* values) {
    UNROLL for (int i = 0; i < N; ++i) asm("" : "+f"(values[i]));
}

//@ store_vector
// N neighbouring elements from registers, in stores of up to 16 bytes.
template <int N, class S, class T> DEVICE void store_vector(S* to, const T* from) {
    constexpr int WIDTH = N * sizeof(S) > 16 ? 16 / sizeof(S) : N;
    Vec<S, WIDTH> stored;
    UNROLL for (int i = 0; i < WIDTH; ++i) stored.v[i] = round_to<S>(from[i]);
    store_vec(to, stored);
    if constexpr (N > WIDTH) store_vector<N - WIDTH>(to + WIDTH, from + WIDTH);
}

//@ store_vector & bf16 float
template <int N> DEVICE void store_vector(bf16* to, const float* from) {
    constexpr int WIDTH = N > 8 ? 8 : N;
    Vec<unsigned, WIDTH / 2> pairs;
    UNROLL for (int i = 0; i < WIDTH; i += 2) pairs.v[i / 2] = pack_bf16(from[i], from[i + 1]);
    store_vec(reinterpret_cast<unsigned*>(to), pairs);
    if constexpr (N > WIDTH) store_vector<N - WIDTH>(to + WIDTH, from + WIDTH);
}

//@ store_vector & f16 float
template <int N> DEVICE void store_vector(f16* to, const float* from) {
    constexpr int WIDTH = N > 8 ? 8 : N;
    Vec<unsigned, WIDTH / 2> pairs;
    UNROLL for (int i = 0; i < WIDTH; i += 2) pairs.v[i / 2] = pack_f16(from[i], from[i + 1]);
    store_vec(reinterpret_cast<unsigned*>(to), pairs);
    if constexpr (N > WIDTH) store_vector<N - WIDTH>(to + WIDTH, from + WIDTH);
}

//@ aligned
template <class... T> DEVICE bool aligned(const T*... p) { return (reinterpret_cast<unsigned long long>(p) | ...) % 16 == 0; }

//@ dynamic_shared
// The shared memory whose size the launch gives, which may exceed the 48 KB that a kernel can declare.
template <class T> DEVICE T* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char launch_bytes[];
    return reinterpret_cast<T*>(launch_bytes);
}

//@ store_accumulators load_accumulators
// Moves N registers to or from the thread's own part of an array in shared memory, which needs no barrier.
template <int N, int THREADS, class T> DEVICE void store_accumulators(const T* registers, T* home) {
    UNROLL for (int i = 0; i < N; i += 4) store_vector<4>(home + i * THREADS + threadIdx.x * 4, registers + i);
}
template <int N, int THREADS, class T> DEVICE void load_accumulators(T* registers, const T* home) {
    UNROLL for (int i = 0; i < N; i += 4) load_vector<4>(registers + i, home + i * THREADS + threadIdx.x * 4);
}
