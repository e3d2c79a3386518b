// Storage types, and every access to memory. The simulator has a twin of what stands under #ifndef OPGEN_SIM.

//@ DEVICE
#define DEVICE __device__ __forceinline__

//@ UNROLL
#define UNROLL _Pragma("unroll")

//@ ROLLED
#define ROLLED _Pragma("unroll 1")

//@ CALLER
#ifndef OPGEN_SIM
#define CALLER 0  // in the simulator, the line that asks for an access
#endif

//@ bf16
struct bf16 { unsigned short bits; };

//@ f16
struct f16 { unsigned short bits; };

//@ Vec
template <class T, int N> struct alignas(sizeof(T) * N) Vec { T v[N]; };

//@ load store
// The simulator's own versions of these check each access, and report the `line` that asked for it.
#ifndef OPGEN_SIM
template <class T> DEVICE T load(const T* p, int line = 0) { return *p; }
template <class T> DEVICE void store(T* p, T value, int line = 0) { *p = value; }
#endif

//@ load & Vec
#ifndef OPGEN_SIM
template <int N, class T> DEVICE Vec<T, N> load(const T* p, int line) { return *reinterpret_cast<const Vec<T, N>*>(p); }
#endif

//@ store & Vec
#ifndef OPGEN_SIM
template <class T, int N> DEVICE void store(T* p, Vec<T, N> v, int line) { *reinterpret_cast<Vec<T, N>*>(p) = v; }
#endif

//@ unpack_f16
#ifndef OPGEN_SIM
DEVICE float unpack_f16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
#endif

//@ pack_bf16
#ifndef OPGEN_SIM
DEVICE unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

//@ pack_f16
#ifndef OPGEN_SIM
DEVICE unsigned pack_f16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

//@ double_to_f16
#ifndef OPGEN_SIM
DEVICE unsigned short double_to_f16(double x) {
    unsigned short bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
    return bits;
}
#endif

//@ double_to_bf16
#ifndef OPGEN_SIM
DEVICE unsigned short double_to_bf16(double x) {
    const float nearer_zero = __double2float_rz(x);  // then made odd if inexact, so that two roundings equal one
    return pack_bf16(__uint_as_float(__float_as_uint(nearer_zero) | (nearer_zero != x)), 0.0f);
}
#endif

//@ widen & bf16
DEVICE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

//@ widen & f16
DEVICE float widen(f16 x) { return unpack_f16(x.bits); }

//@ narrow
template <class S, class T> DEVICE S narrow(T x) { return S(x); }

//@ narrow & bf16 float
template <> DEVICE bf16 narrow<bf16>(float x) { return {(unsigned short)pack_bf16(x, 0.0f)}; }

//@ narrow & f16 float
template <> DEVICE f16 narrow<f16>(float x) { return {(unsigned short)pack_f16(x, 0.0f)}; }

//@ narrow & bf16 double
template <> DEVICE bf16 narrow<bf16>(double x) { return {double_to_bf16(x)}; }

//@ narrow & f16 double
template <> DEVICE f16 narrow<f16>(double x) { return {double_to_f16(x)}; }

//@ read
// N neighbouring elements into registers, in loads of up to 16 bytes. Recursion compiles sooner than nested loops.
template <int N, class T, class S> DEVICE void read(T* to, const S* from, int line = CALLER) {
    constexpr int WIDTH = N * sizeof(S) > 16 ? 16 / sizeof(S) : N;
    const Vec<S, WIDTH> loaded = load<WIDTH>(from, line);
    UNROLL for (int i = 0; i < WIDTH; ++i) to[i] = loaded.v[i];
    if constexpr (N > WIDTH) read<N - WIDTH>(to + WIDTH, from + WIDTH, line);
}

//@ unpack & bf16
template <int N, class T> DEVICE void unpack(T* to, const unsigned* pairs, bf16) {
    UNROLL for (int i = 0; i < N; ++i) to[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
}

//@ unpack & f16
template <int N, class T> DEVICE void unpack(T* to, const unsigned* pairs, f16) {
    UNROLL for (int i = 0; i < N; ++i) to[i] = unpack_f16(pairs[i / 2] >> 16 * (i % 2));
}

//@ read_halves
template <int N, class T, class S> DEVICE void read_halves(T* to, const S* from, int line = CALLER) {
    constexpr int WIDTH = N > 8 ? 8 : N;
    const Vec<unsigned, WIDTH / 2> pairs = load<WIDTH / 2>(reinterpret_cast<const unsigned*>(from), line);
    unpack<WIDTH>(to, pairs.v, S());
    if constexpr (N > WIDTH) read_halves<N - WIDTH>(to + WIDTH, from + WIDTH, line);
}

//@ keep_unpacked
// Left to itself, the compiler unpacks these again in every turn of the loop that reads them.
template <int N> DEVICE void keep_unpacked(float* values) {
#ifndef OPGEN_SIM
    UNROLL for (int i = 0; i < N; ++i) asm("" : "+f"(values[i]));
#endif
}

//@ write
// N neighbouring elements from registers, in stores of up to 16 bytes.
template <int N, class S, class T> DEVICE void write(S* to, const T* from, int line = CALLER) {
    constexpr int WIDTH = N * sizeof(S) > 16 ? 16 / sizeof(S) : N;
    Vec<S, WIDTH> stored;
    UNROLL for (int i = 0; i < WIDTH; ++i) stored.v[i] = narrow<S>(from[i]);
    store(to, stored, line);
    if constexpr (N > WIDTH) write<N - WIDTH>(to + WIDTH, from + WIDTH, line);
}

//@ write & bf16 float
template <int N> DEVICE void write(bf16* to, const float* from, int line = CALLER) {
    constexpr int WIDTH = N > 8 ? 8 : N;
    Vec<unsigned, WIDTH / 2> pairs;
    UNROLL for (int i = 0; i < WIDTH; i += 2) pairs.v[i / 2] = pack_bf16(from[i], from[i + 1]);
    store(reinterpret_cast<unsigned*>(to), pairs, line);
    if constexpr (N > WIDTH) write<N - WIDTH>(to + WIDTH, from + WIDTH, line);
}

//@ write & f16 float
template <int N> DEVICE void write(f16* to, const float* from, int line = CALLER) {
    constexpr int WIDTH = N > 8 ? 8 : N;
    Vec<unsigned, WIDTH / 2> pairs;
    UNROLL for (int i = 0; i < WIDTH; i += 2) pairs.v[i / 2] = pack_f16(from[i], from[i + 1]);
    store(reinterpret_cast<unsigned*>(to), pairs, line);
    if constexpr (N > WIDTH) write<N - WIDTH>(to + WIDTH, from + WIDTH, line);
}

//@ aligned
template <class... T> DEVICE bool aligned(const T*... p) { return (reinterpret_cast<unsigned long long>(p) | ...) % 16 == 0; }

//@ dynamic_shared
// The shared memory whose size the launch gives, which may exceed the 48 KB that a kernel can declare.
#ifndef OPGEN_SIM
template <class T> DEVICE T* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char launch_bytes[];
    return reinterpret_cast<T*>(launch_bytes);
}
#endif

//@ park unpark
// Moves N registers to or from the thread's own part of an array in shared memory, which needs no barrier.
template <int N, int THREADS, class T> DEVICE void park(const T* registers, T* home) {
    UNROLL for (int i = 0; i < N; i += 4) write<4>(home + i * THREADS + threadIdx.x * 4, registers + i);
}
template <int N, int THREADS, class T> DEVICE void unpark(T* registers, const T* home) {
    UNROLL for (int i = 0; i < N; i += 4) read<4>(registers + i, home + i * THREADS + threadIdx.x * 4);
}

//@ next_pass
#ifndef OPGEN_SIM
DEVICE void next_pass() {}  // tells the simulator's profiler that a row is read again
#endif
