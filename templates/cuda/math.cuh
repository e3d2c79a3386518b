// Arithmetic that CUDA lacks, or defines otherwise than a spec does.

//@ INF
#define INF __int_as_float(0x7f800000)

//@ NOT_A_NUMBER
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

//@ ex2
DEVICE float ex2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

//@ rcp
DEVICE float rcp(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

//@ fast_exp
DEVICE float fast_exp(float x) { return ex2(x * 1.442695f); }

//@ small_exp
// Like fast_exp, but a result below 2^-126 is a denormal and not 0.
DEVICE float small_exp(float x) { return exp2f(x * 1.442695f); }

//@ or_else
template <class T> DEVICE T or_else(T x, T otherwise) { return x != x ? otherwise : x; }

//@ max_nan & float
DEVICE float max_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

//@ min_nan & float
DEVICE float min_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

//@ max_nan & double
DEVICE double max_nan(double a, double b) { return a != a || b != b ? a + b : fmax(a, b); }

//@ min_nan & double
DEVICE double min_nan(double a, double b) { return a != a || b != b ? a + b : fmin(a, b); }

//@ fast_sigmoid
DEVICE float fast_sigmoid(float x) { return rcp(1.0f + fast_exp(-x)); }

//@ sigmoid & float
// Puts back what rounding the exponent loses, and takes a step of Newton's method. The clamp keeps the divisor finite.
// Rounding down leaves no negative loss that matters, so saturating it, which is free, only removes x = inf's NaN.
DEVICE float sigmoid(float x) {
    const float z = min_nan(-x, 88.0f), exponent = __fmul_rd(z, 1.442695f), e = ex2(exponent);
    const float lost = __saturatef(fmaf(exponent, -0.6931472f, z));
    const float divisor = 1.0f + fmaf(e, lost, e), estimate = rcp(divisor);
    return fmaf(estimate, fmaf(-divisor, estimate, 1.0f), estimate);
}

//@ sigmoid & double
DEVICE double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }

//@ sech2 & float
// The slope of tanh. 1 - tanh(x)^2 would cancel to 0 from x = 10 on.
DEVICE float sech2(float x) {
    const float e = expf(-2.0f * fabsf(x));
    return 4.0f * e * rcp(fmaf(e, 2.0f + e, 1.0f));
}

//@ sech2 & double
DEVICE double sech2(double x) {
    const double e = exp(-2.0 * fabs(x));
    return 4.0 * e / fma(e, 2.0 + e, 1.0);
}

//@ softplus
template <class T> DEVICE T softplus(T x) { return fmax(x, T(0)) + log1p(exp(-fabs(x))); }

//@ signum
template <class T> DEVICE T signum(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x + T(0); }

//@ wrapping_add
// C++ may assume that signed integers never overflow. A spec's wrap around.
DEVICE long long wrapping_add(unsigned long long a, unsigned long long b) { return a + b; }

//@ wrapping_sub
DEVICE long long wrapping_sub(unsigned long long a, unsigned long long b) { return a - b; }

//@ wrapping_mul
DEVICE long long wrapping_mul(unsigned long long a, unsigned long long b) { return a * b; }

//@ floor_mod
// Python's %, but 0 for a divisor of 0.
DEVICE long long floor_mod(long long a, long long b) {
    const long long rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

//@ floor_div
// Python's //, but 0 for a divisor of 0.
DEVICE long long floor_div(long long a, long long b) {
    if (b == 0 || b == -1) return b ? 0ULL - a : 0;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

//@ real_mod
template <class T> DEVICE T real_mod(T a, T b) {
    const T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

//@ real_floor_div
template <class T> DEVICE T real_floor_div(T a, T b) {
    const T rest = fmod(a, b);
    const T quotient = rint((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
    return b == 0 ? a / b : quotient == 0 ? copysign(T(0), a / b) : quotient;
}
