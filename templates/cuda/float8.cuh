// The two 8-bit floats. Rounding goes to even and saturates. An infinity stays one in E5M2, and is NaN in E4M3.

//@ e4m3
struct e4m3 { unsigned char bits; };

//@ e5m2
struct e5m2 { unsigned char bits; };

//@ to_float & e4m3
// Moved into a float16's fields, the value is 2^8 too small, also if it is a denormal.
DEVICE float to_float(e4m3 x) {
    const unsigned size = x.bits & 0x7f;
    return size == 0x7f ? NOT_A_NUMBER : unpack_f16((x.bits & 0x80) << 8 | size << 7) * 256.0f;
}

//@ to_float & e5m2
DEVICE float to_float(e5m2 x) { return unpack_f16(x.bits << 8); }

//@ saturated_bits
// For GPUs before sm_89, which have no instruction for it. A denormal is rounded by adding a float with its spacing.
template <int MANTISSA, int BIAS> DEVICE unsigned saturated_bits(float x, float largest) {
    constexpr int DROPPED = 23 - MANTISSA;
    const unsigned size = __float_as_uint(fminf(fabsf(x), largest));
    const unsigned normal = ((size + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA);
    const unsigned denormal = __float_as_uint(fabsf(x) + __uint_as_float((128 - BIAS + DROPPED) << 23)) & 0x7f;
    return x != x ? 0x7f : (__float_as_uint(x) >> 24 & 0x80) | (size >> 23 > 127 - BIAS ? normal : denormal);
}

//@ convert_e4m3
DEVICE unsigned short convert_e4m3(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

//@ convert_e5m2
DEVICE unsigned short convert_e5m2(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

//@ pack_float8 & e4m3
// x * 0 + x makes an infinity NaN, and changes nothing else.
DEVICE unsigned short pack_float8(float low, float high, e4m3) {
    low = fmaf(low, 0.0f, low);
    high = fmaf(high, 0.0f, high);
#if __CUDA_ARCH__ >= 890
    return convert_e4m3(low, high);
#else
    return saturated_bits<3, 7>(low, 448.0f) | saturated_bits<3, 7>(high, 448.0f) << 8;
#endif
}

//@ pack_float8 & e5m2
// An infinity's code is the next after the largest finite one, to which it saturates.
DEVICE unsigned short pack_float8(float low, float high, e5m2) {
    const unsigned infinite = (fabsf(low) == INF) | (fabsf(high) == INF) << 8;
#if __CUDA_ARCH__ >= 890
    return convert_e5m2(low, high) + infinite;
#else
    return (saturated_bits<2, 15>(low, 57344.0f) | saturated_bits<2, 15>(high, 57344.0f) << 8) + infinite;
#endif
}

//@ rounded_to_odd
// Rounding this float again gives what rounding the double once would.
DEVICE float rounded_to_odd(double x) {
    const float nearest = x;
    return nearest == x || x != x ? nearest : __uint_as_float((__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(x))) | 1);
}

//@ round_to & e4m3
template <> DEVICE e4m3 round_to<e4m3>(float x) { return {(unsigned char)pack_float8(x, 0.0f, e4m3())}; }

//@ round_to & e5m2
template <> DEVICE e5m2 round_to<e5m2>(float x) { return {(unsigned char)pack_float8(x, 0.0f, e5m2())}; }

//@ round_to & e4m3 double
template <> DEVICE e4m3 round_to<e4m3>(double x) { return round_to<e4m3>(rounded_to_odd(x)); }

//@ round_to & e5m2 double
template <> DEVICE e5m2 round_to<e5m2>(double x) { return round_to<e5m2>(rounded_to_odd(x)); }

//@ load_float8s
template <int N, class T, class S> DEVICE void load_float8s(T* to, const S* from) {
    constexpr int WIDTH = N > 16 ? 16 : N;
    const Vec<unsigned short, WIDTH / 2> pairs = load_vec<WIDTH / 2>(reinterpret_cast<const unsigned short*>(from));
    UNROLL for (int i = 0; i < WIDTH; ++i) to[i] = to_float(S{(unsigned char)(pairs.v[i / 2] >> 8 * (i % 2))});
    if constexpr (N > WIDTH) load_float8s<N - WIDTH>(to + WIDTH, from + WIDTH);
}

//@ load_vector & e4m3
template <int N, class T> DEVICE void load_vector(T* to, const e4m3* from) { load_float8s<N>(to, from); }

//@ load_vector & e5m2
template <int N, class T> DEVICE void load_vector(T* to, const e5m2* from) { load_float8s<N>(to, from); }

//@ store_float8s
template <int N, class S> DEVICE void store_float8s(S* to, const float* from) {
    constexpr int WIDTH = N > 16 ? 16 : N;
    Vec<unsigned short, WIDTH / 2> pairs;
    UNROLL for (int i = 0; i < WIDTH; i += 2) pairs.v[i / 2] = pack_float8(from[i], from[i + 1], S());
    store_vec(reinterpret_cast<unsigned short*>(to), pairs);
    if constexpr (N > WIDTH) store_float8s<N - WIDTH>(to + WIDTH, from + WIDTH);
}

//@ store_vector & e4m3
template <int N> DEVICE void store_vector(e4m3* to, const float* from) { store_float8s<N>(to, from); }

//@ store_vector & e5m2
template <int N> DEVICE void store_vector(e5m2* to, const float* from) { store_float8s<N>(to, from); }
