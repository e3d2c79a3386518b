// The derivatives of lgamma, which CUDA lacks.

//@ digamma digammaf
// Reflects a negative x, steps it up past the poles, and then takes the asymptotic series.
template <class T> DEVICE T digamma(T x) {
    T total = 0;
    if (x < 0) {
        const T offset = x - rint(x);
        total = offset == 0 ? T(NOT_A_NUMBER) : T(-3.141592653589793) * cospi(offset) / sinpi(offset);
        x = 1 - x;
    }
    for (; x < (sizeof(T) == 4 ? 6 : 12); x += 1) total -= 1 / x;
    const T inverse = 1 / x, z = inverse * inverse;
    T series = T(1.0 / 252);
    if (sizeof(T) == 8) series -= z * (T(1.0 / 240) - z * (T(1.0 / 132) - z * (T(691.0 / 32760) - z * T(1.0 / 12))));
    return total + (log(x) - (T(0.5) * inverse + z * (T(1.0 / 12) - z * (T(1.0 / 120) - z * series))));
}

//@ digammaf
DEVICE float digammaf(float x) { return digamma(x); }

//@ pole_term
// n! / x^(n + 1)
template <class T> DEVICE T pole_term(int n, T x) {
    const T inverse = 1 / x;
    T term = inverse;
    for (int k = 1; k <= n; ++k) term *= k * inverse;
    return term;
}

//@ pole_series
// The sum of pole_term(n, x + k) over every k from 0, for x > -1. Its tail comes from the Euler-Maclaurin formula.
template <class T> DEVICE T pole_series(int n, T x) {
    const T weights[8] = {T(1.0 / 12), T(-1.0 / 720), T(1.0 / 30240), T(-1.0 / 1209600), T(1.0 / 47900160),
                          T(-691.0 / 1307674368000), T(1.0 / 74724249600), T(-3617.0 / 10670622842880000)};
    T total = 0;
    for (; x < n + (sizeof(T) == 4 ? 6 : 12); x += 1) total += pole_term(n, x);
    const T inverse = 1 / x;
    T term = pole_term(n - 1, x), tail = 0;
    total += term * (1 + T(0.5) * n * inverse);
#pragma unroll
    for (int k = 0; k < (sizeof(T) == 4 ? 4 : 8); ++k) {
        term *= (n + 2 * k) * (n + 2 * k + 1) * (inverse * inverse);
        tail += weights[k] * term;
    }
    return total + tail;
}

//@ polygamma polygammaf
// The nth derivative of digamma, for n >= 1. The poles between a negative x and 0 are a difference of two series.
template <class T> DEVICE T polygamma(T order, T x) {
    const int n = int(order);
    const T sign = n % 2 ? 1 : -1, offset = x < 0 ? x - rint(x) : x;
    const T total = sign * pole_series(n, offset);
    return x < 0 ? total + (pole_series(n, 1 - offset) - pole_series(n, 1 - x)) : total;
}

//@ polygammaf
DEVICE float polygammaf(float order, float x) { return polygamma(order, x); }
