// Host twins of the device helpers that access memory or hold inline PTX. The loader removes the originals.
#pragma once

#include "cuda_builtins.h"
#include "cuda_math.h"

namespace simt {

constexpr SharedDeclaration DYNAMIC_SHARED = {"dynamic_shared", 0, 16, 0};

#ifdef SIMT_CHECKED
__attribute__((noinline)) inline void announce(const void* address, unsigned size, bool is_store, int line) {
    self()->services->access(mutable_self(), address, size, is_store, self()->caller ? self()->caller : line);
}

inline void announce_copy(const void* to, bool has_arrived, int line) {
    self()->services->copy(mutable_self(), to, has_arrived, self()->caller ? self()->caller : line);
}
#else
inline void announce(const void*, unsigned, bool, int) {}
inline void announce_copy(const void*, bool, int) {}
#endif

// The loader puts `At{__LINE__} =` before a helper's first argument, so it lives until the helper has returned.
struct At {
    At(int line) { mutable_self()->caller = line; }
    ~At() { mutable_self()->caller = 0; }
    template <class T>
    T&& operator=(T&& argument) && { return static_cast<T&&>(argument); }
};

// Lives as long as a loop over a row runs. The profiler counts a sector once in each outermost one.
struct Pass {
    Pass() { mutable_self()->pass += mutable_self()->open_passes++ == 0; }
    ~Pass() { --mutable_self()->open_passes; }
};

template <class T>
inline T read(const void* address, int line) {
    static_assert(128 % sizeof(T) == 0, "the size of a load must be a power of two, up to 128 bytes");
    announce(address, sizeof(T), false, line);
    T value;
    __builtin_memcpy(&value, address, sizeof value);
    return value;
}

template <class T>
inline void write(void* address, const T& value, int line) {
    static_assert(128 % sizeof(T) == 0, "the size of a store must be a power of two, up to 128 bytes");
    announce(address, sizeof(T), true, line);
    __builtin_memcpy(address, &value, sizeof value);
}

inline float flush_denormal(float x) { return pick(fabsf(x) < 0x1p-126f, copysignf(0, x), x); }

// True of normal powers of two, zeros and infinities.
inline bool has_no_fraction(float x) { return (__float_as_uint(x) & 0x007fffffu) == 0; }

// In [-1, 1], and always the same for the same x.
inline float noise(float x) {
    const unsigned mixed = __float_as_uint(x) * 0x9e3779b1u;
    return static_cast<int>((mixed ^ mixed >> 15) * 0x85ebca6bu) * 0x1p-31f;
}

// An instruction's result for x, at most `ulps` from `exact`. Powers of two stay exact and no result crosses one.
inline float approximate(double exact, float x, double ulps) {
    const float rounded = exact;
    const double most = (ulps - 0.51) * 0x1p-23 * __uint_as_float(__float_as_uint(rounded) & 0xff800000u);
    const float erred = exact + noise(x) * most;
    const bool crosses = (__float_as_uint(erred) ^ __float_as_uint(rounded)) >> 23;
    return flush_denormal(pick(has_no_fraction(rounded) | crosses, rounded, erred));
}

// 2^f for |f| <= 0.5, with `error` added before the one rounding that matters. The rest errs by under 0.1 ulp.
inline float power_of_two(float f, float error) {
    constexpr float LN2 = 0.693147182f, LN2_REST = -1.90465421e-9f;
    const float head = fmaf(f, LN2, 1), lost = fmaf(f, LN2, 1 - head), f2 = f * f;
    const float high = fmaf(f2, fmaf(f2, 1.32154868e-6f, fmaf(f, 1.52527338e-5f, 1.54035304e-4f)),
                            fmaf(f, 1.33335581e-3f, 9.61812911e-3f));  // Taylor's series
    const float curve = fmaf(f2, high, fmaf(f, 5.55041087e-2f, 0.240226507f));
    return head + fmaf(f2, curve, lost + fmaf(f, LN2_REST, error));
}

// Rounds to nearest even in a 16-bit format with this many fraction bits.
inline unsigned short narrow(double x, int fraction_bits) {
    if (x != x) return 0x7fff;
    const Bits bits = __double_as_longlong(x);
    const unsigned sign = bits >> 48 & 0x8000, infinity = 0x7fff >> fraction_bits << fraction_bits;
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + bias;
    const int dropped = 52 - fraction_bits + max(1 - exponent, 0);
    if (dropped > 53) return sign;
    const Bits significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    const unsigned kept = (significand + (1ull << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    return sign | min((max(exponent - 1, 0) << fraction_bits) + kept, infinity);  // the leading 1 adds to the exponent
}

inline unsigned round_to_bf16(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace simt

template <class T>
inline T load(const T* address, int line = __builtin_LINE()) {
    return simt::read<T>(address, line);
}

template <class T>
inline void store(T* address, T value, int line = __builtin_LINE()) {
    simt::write(address, value, line);
}

// The host moves a vector from any address, so only the sanitizer and the profiler pay for the GPU's way round.
#ifdef SIMT_CHECKED
inline unsigned misalignment(const void* address, unsigned bytes) { return reinterpret_cast<simt::Address>(address) % bytes; }
#else
inline unsigned misalignment(const void*, unsigned) { return 0; }
#endif

template <class T>
inline T* opaque(T* address) { return address; }

template <class T>
inline T pinned(T value) { return value; }

template <int N>
inline void keep_unpacked(float*) {}

template <class T>
inline T* dynamic_shared() {
    return static_cast<T*>(simt::shared_array(&simt::DYNAMIC_SHARED));
}

template <unsigned THREADS>
inline void sync_group(int line = __builtin_LINE()) {
    static_assert(THREADS % simt::WARP_SIZE == 0, "a group is made of whole warps");
    simt::self()->services->barrier(simt::mutable_self(), THREADS, line);
}

// ex2, lg2, rcp and rsqrt, each .approx.ftz.f32

// Most kernels spend their time in this one, so it keeps to floats and has no branch or call to stop vectorizing.
// As on the hardware, a negative x never gives more than 1.
inline float ex2(float x) {
    constexpr float SHIFT = 0x1.8p23f;  // leaves the nearest integer in a sum's lowest bits
    const float shifted = x + SHIFT, f = x - (shifted - SHIFT);
    const float most = simt::pick(f < 0, 1.4f * 0x1p-24f, 1.4f * 0x1p-23f), room = 0.5f * fabsf(f);
    const float error = simt::noise(x) * simt::pick(most < room, most, room);  // so no result crosses a power of two
    const unsigned bits = __float_as_uint(simt::power_of_two(f, error)) + (__float_as_uint(shifted) << 23);
    const float beyond = simt::pick(x < 0, 0, x + __builtin_inff());
    return simt::pick((x >= -126) & (x < 128), __uint_as_float(bits), beyond);
}

inline float rcp(float x) { return simt::approximate(1.0 / simt::flush_denormal(x), x, 1); }

// CUDA's own function is the instruction without .ftz: it has the same error, but takes denormals.
inline float rsqrtf(float x) { return simt::approximate(rsqrt(static_cast<double>(x)), x, 2); }
inline float rsqrt(float x) { return rsqrtf(x); }

inline float rsq(float x) { return rsqrtf(simt::flush_denormal(x)); }

inline float lg2(float x) {
    x = simt::flush_denormal(x);
    const double exact = log2(static_cast<double>(x));
    if (simt::has_no_fraction(x)) return exact;
    if (!(x > 0.5f && x < 2.0f)) return simt::approximate(exact, x, 2);
    const double result = exact + simt::noise(x) * (0x1p-22 - 0x1p-24);  // near 1 the error is absolute
    return result * exact > 0 ? result : exact;
}

// max.NaN.f32 and min.NaN.f32. A maximum is mostly a step of a reduction, which a branch makes wait less.
inline float max_nan(float a, float b) {
    if (__builtin_expect(__builtin_islessgreater(a, b), true)) return a > b ? a : b;
    return __uint_as_float(a == b ? __float_as_uint(a) & __float_as_uint(b) : 0x7fffffffu);  // +0 over -0
}

inline float min_nan(float a, float b) {
    const unsigned smaller = __float_as_uint(a < b ? a : b) | (__float_as_uint(a) & 0x80000000u);
    return simt::pick(__builtin_isunordered(a, b), __uint_as_float(0x7fffffffu), __uint_as_float(smaller));
}

inline unsigned short double_to_f16(double x) { return simt::narrow(x, 10); }
inline unsigned short double_to_bf16(double x) { return simt::narrow(x, 7); }

inline unsigned pack_bf16(float low, float high) { return simt::round_to_bf16(low) | simt::round_to_bf16(high) << 16; }

inline unsigned pack_f16(float low, float high) {
    return double_to_f16(low) | static_cast<unsigned>(double_to_f16(high)) << 16;
}

inline float unpack_f16(unsigned short bits) {
    const unsigned sign = (bits & 0x8000u) << 16, magnitude = bits & 0x7fffu;
    if (magnitude >= 0x7c00) return __uint_as_float(sign | 0x7f800000u | magnitude << 13);
    if (magnitude < 0x0400) return __uint_as_float(sign | __float_as_uint(magnitude * 0x1p-24f));
    return __uint_as_float(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}
