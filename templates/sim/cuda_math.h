// CUDA's integer intrinsics, bit casts and math functions.
#pragma once

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

namespace simt {

// With no branch, which random data would mispredict and which would keep the compiler from vectorizing a loop.
inline float pick(bool first, float a, float b) {
    return __uint_as_float(__float_as_uint(b) ^ ((__float_as_uint(a) ^ __float_as_uint(b)) & -unsigned{first}));
}

}  // namespace simt

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline long long __double2ll_rz(double x) {
    if (x >= 0x1p63) return __LONG_LONG_MAX__;
    return x >= -0x1p63 ? static_cast<long long>(x) : -__LONG_LONG_MAX__ - 1;  // NaN fails both comparisons
}
inline long long __float2ll_rz(float x) { return __double2ll_rz(x); }

#define SIMT_MIN_MAX(Result, A, B)                        \
    inline Result min(A a, B b) { return a < b ? a : b; } \
    inline Result max(A a, B b) { return a > b ? a : b; }
SIMT_MIN_MAX(int, int, int)
SIMT_MIN_MAX(unsigned, unsigned, unsigned)
SIMT_MIN_MAX(unsigned, int, unsigned)
SIMT_MIN_MAX(unsigned, unsigned, int)
SIMT_MIN_MAX(long long, long long, long long)
SIMT_MIN_MAX(unsigned long long, unsigned long long, unsigned long long)
#undef SIMT_MIN_MAX

inline int abs(int x) { return x < 0 ? 0u - x : x; }
inline long long abs(long long x) { return x < 0 ? 0ull - x : x; }

// The C library has these. CUDA also overloads the plain name for float.
#define SIMT_UNARY(name)                      \
    extern "C" double name(double) noexcept;  \
    extern "C" float name##f(float) noexcept; \
    inline float name(float x) { return name##f(x); }
#define SIMT_BINARY(name)                            \
    extern "C" double name(double, double) noexcept; \
    extern "C" float name##f(float, float) noexcept; \
    inline float name(float a, float b) { return name##f(a, b); }
SIMT_UNARY(exp)
SIMT_UNARY(exp2)
SIMT_UNARY(expm1)
SIMT_UNARY(log)
SIMT_UNARY(log2)
SIMT_UNARY(log1p)
SIMT_UNARY(sqrt)
SIMT_UNARY(tanh)
SIMT_UNARY(erf)
SIMT_UNARY(erfc)
SIMT_UNARY(sin)
SIMT_UNARY(cos)
SIMT_UNARY(tan)
SIMT_UNARY(asin)
SIMT_UNARY(acos)
SIMT_UNARY(atan)
SIMT_UNARY(sinh)
SIMT_UNARY(cosh)
SIMT_UNARY(lgamma)
SIMT_UNARY(fabs)
SIMT_UNARY(floor)
SIMT_UNARY(ceil)
SIMT_UNARY(rint)
SIMT_UNARY(trunc)
SIMT_BINARY(fmod)
SIMT_BINARY(pow)
SIMT_BINARY(atan2)
SIMT_BINARY(hypot)
SIMT_BINARY(copysign)
#undef SIMT_UNARY
#undef SIMT_BINARY

inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }

// A NaN operand is ignored, and +0 > -0. The C library's versions are slow calls that leave the zeros unordered.
#define SIMT_FMIN_FMAX(T, smaller, larger)                                                                     \
    inline T smaller(T a, T b) { return a == b ? (__builtin_signbit(a) ? a : b) : (a < b || b != b ? a : b); } \
    inline T larger(T a, T b) { return a == b ? (__builtin_signbit(a) ? b : a) : (a > b || b != b ? a : b); }
SIMT_FMIN_FMAX(double, fmin, fmax)
SIMT_FMIN_FMAX(float, fminf, fmaxf)
#undef SIMT_FMIN_FMAX
inline float fmin(float a, float b) { return fminf(a, b); }
inline float fmax(float a, float b) { return fmaxf(a, b); }

inline float __fmul_rd(float a, float b) {
    const float nearest = a * b;  // a double holds the exact product
    const unsigned below = __float_as_uint(nearest) - (__float_as_int(nearest) >> 31 | 1);
    return simt::pick(nearest > static_cast<double>(a) * b, __uint_as_float(below), nearest);
}

inline float __saturatef(float x) { return simt::pick(x > 1, 1, simt::pick(x > 0, x, 0)); }  // NaN gives +0

inline double rsqrt(double x) { return 1.0 / sqrt(x); }  // rsqrtf is approximate, and so stands in twins.h

// Every step before the multiplication by pi is exact, so the zeros are exact too.
inline double sinpi(double x) {
    const double turn = fmod(fabs(x), 2.0), half = turn < 1.0 ? turn : turn - 1.0;
    const double size = sin(3.141592653589793 * (half > 0.5 ? 1.0 - half : half));
    return copysign(1.0, x) * (turn > 1.0 ? -size : size);
}
inline double cospi(double x) {
    const double turn = fmod(fabs(x), 2.0), half = turn > 1.0 ? 2.0 - turn : turn;
    return half < 0.25 ? cos(3.141592653589793 * half) : sin(3.141592653589793 * (0.5 - half));
}
inline float sinpif(float x) { return sinpi(static_cast<double>(x)); }
inline float cospif(float x) { return cospi(static_cast<double>(x)); }
inline float sinpi(float x) { return sinpif(x); }
inline float cospi(float x) { return cospif(x); }
