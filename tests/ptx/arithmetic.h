// The types and the arithmetic that instructions.py names. Nothing here comes from the simulator's twins.
#pragma once

#include <fenv.h>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using s128 = __int128;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using b128 = u128;
using pred = bool;
using f32 = float;
using f64 = double;

// A 16-bit float is computed in a type that also holds any 64-bit integer, and rounded when it is encoded.
using Exact = long double;
using f16 = Exact;
using bf16 = Exact;

// Integers and bits

inline u32 at_most(u32 x, u32 limit) { return x < limit ? x : limit; }
inline u64 joined(u32 high, u32 low) { return (u64)high << 32 | low; }
inline int highest_bit(u64 x) { return x ? 63 - __builtin_clzll(x) : -1; }

// A sum that carries, and a difference that borrows, both have the bit above the result set.
inline u64 with_carry(u128 total, int bits, bool writes_flag, bool& carry) {
    if (writes_flag) carry = total >> bits & 1;
    return total;
}

inline u64 reversed(u64 x) {
    u64 result = 0;
    for (int i = 0; i < 64; ++i) result |= (x >> i & 1) << (63 - i);
    return result;
}

inline u64 extract(u64 x, u32 start, u32 length, u32 bits, bool is_signed) {
    const u64 fill = is_signed && length && x >> at_most(start + length - 1, bits - 1) & 1;
    u64 result = 0;
    for (u32 i = 0; i < bits; ++i) result |= (i < length && start + i < bits ? x >> (start + i) & 1 : fill) << i;
    return result;
}

inline u64 insert(u64 field, u64 into, u32 start, u32 length) {
    if (start >= 64) return into;
    const u64 mask = (((u128)1 << at_most(length, 64)) - 1) << start;
    return (into & ~mask) | (field << start & mask);
}

// The top bit of a selector's digit asks for the byte's sign, in all eight bits.
inline u32 permute(u64 bytes, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i, selector >>= 4) {
        const u8 byte = bytes >> 8 * (selector & 7);
        result |= (u32)(selector & 8 ? byte >> 7 ? 0xff : 0 : byte) << 8 * i;
    }
    return result;
}

inline u32 look_up(u32 a, u32 b, u32 c, u8 table) {
    u32 result = 0;
    for (int row = 0; row < 8; ++row) {
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
}

template <class T>
inline T clamped(Exact x) {
    constexpr u64 greatest = ~0ull >> (64 - 8 * sizeof(T) + ((T)-1 < 0));
    constexpr T least = (T)~greatest;
    return x >= greatest ? (T)greatest : x <= least ? least : (T)x;
}

// NaN gives 0, unless either side has 64 bits.
template <class T>
inline T to_integer(Exact x, int source_bits) {
    if (x == x) return clamped<T>(x);
    return source_bits == 64 || sizeof(T) == 8 ? (T)(1ull << (8 * sizeof(T) - 1)) : 0;
}

// Floats

constexpr int rn = FE_TONEAREST, rz = FE_TOWARDZERO, rm = FE_DOWNWARD, rp = FE_UPWARD;

// Sets the CPU's rounding mode for one instruction. Unoptimized code keeps its arithmetic inside the scope.
struct Rounding {
    explicit Rounding(int mode) { fesetround(mode); }
    ~Rounding() { fesetround(rn); }
};

inline Exact whole(Exact x, int mode) {
    const Rounding rounding(mode);
    return __builtin_rintl(x);
}

// Single precision has one NaN as a result. Double precision keeps payloads, and `encode` sees to 16 bits.
inline f32 canonical(f32 x) { return x == x ? x : __builtin_bit_cast(f32, 0x7fffffff); }
inline f64 canonical(f64 x) { return x; }
inline Exact canonical(Exact x) { return x; }

inline f32 fused(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
inline f64 fused(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
inline Exact fused(Exact a, Exact b, Exact c) { return a * b + c; }  // the product of two 16-bit floats is exact

inline f32 root(f32 x) { return __builtin_sqrtf(x); }
inline f64 root(f64 x) { return __builtin_sqrt(x); }

inline f16 flush_f16(f16 x) { return __builtin_fabsl(x) < 0x1p-14 ? x * 0 : x; }
inline f32 flush_f32(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
inline f64 flush_f64(f64 x) { return __builtin_fabs(x) < 0x1p-1022 ? x * 0 : x; }

template <class T>
inline T extreme(T a, T b, bool greater, bool keeps_nan) {
    if (a != a || b != b) return keeps_nan ? a + b : a != a ? b : a;
    const bool a_is_greater = a == b ? !__builtin_signbit(a) : a > b;  // +0 over -0
    return a_is_greater == greater ? a : b;
}

inline bf16 decode_bf16(u16 bits) { return __builtin_bit_cast(f32, (u32)bits << 16); }

inline f16 decode_f16(u16 bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const f64 finite = exponent ? __builtin_ldexp(1024 + fraction, exponent - 25) : fraction * 0x1p-24;
    const f64 size = exponent < 31 ? finite : fraction ? __builtin_nan("") : __builtin_inf();
    return bits >> 15 ? -size : size;
}

// Counts x in units of the last place, and rounds that count in the current mode.
inline u32 encode(Exact x, int fraction_bits, int least_exponent) {
    const u32 sign = __builtin_signbit(x) ? 0x8000 : 0, infinity = 0x8000 - (1 << fraction_bits);
    if (x != x) return 0x7fff;
    if (x == 0) return sign;
    if (__builtin_isinf(x)) return sign | infinity;
    const int found = __builtin_ilogbl(x), exponent = found < least_exponent ? least_exponent : found;
    const u32 units = __builtin_fabsl(__builtin_rintl(__builtin_scalbnl(x, fraction_bits - exponent)));
    const u32 size = ((exponent - least_exponent) << fraction_bits) + units;
    if (size < infinity) return sign | size;
    const bool overflows = fegetround() == rn || fegetround() == (sign ? rm : rp);
    return sign | (overflows ? infinity : infinity - 1);
}

inline u32 encode_f16(Exact x) { return encode(x, 10, -14); }
inline u32 encode_bf16(Exact x) { return encode(x, 7, -126); }

// With .satfinite, an infinity too gives the largest finite code.
inline u32 saturated_byte(u32 wide, u32 largest) {
    const u32 size = wide & 0x7fff;
    return size == 0x7fff ? 0x7f : (wide >> 8 & 0x80) | (size < largest ? size : largest);
}
inline u32 encode_e4m3(Exact x) { return saturated_byte(encode(x, 3, -6), 0x7e); }
inline u32 encode_e5m2(Exact x) { return saturated_byte(encode(x, 2, -14), 0x7b); }

// Approximate instructions. Their errors have the hardware's size, but not its bits.

// In [-1, 1], and a function of x.
inline f64 scatter(f64 x) {
    u64 bits = __builtin_bit_cast(u64, x);
    for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
    return (s64)bits * 0x1p-63;
}

// At most `bound` from `exact`, rounding included. Powers of two stay exact, and no result crosses one.
inline f32 within(f64 exact, f64 bound) {
    const f32 nearest = exact, erred = exact + scatter(exact) * bound;
    const u32 bits = __builtin_bit_cast(u32, nearest);
    const bool crosses = (bits ^ __builtin_bit_cast(u32, erred)) >> 23;
    return canonical(bits << 9 == 0 || crosses || __builtin_fabs(erred - exact) > bound ? nearest : erred);
}

inline f32 within_ulps(f64 exact, f64 ulps) {
    const f64 power_below = __builtin_bit_cast(f64, __builtin_bit_cast(u64, exact) & 0x7ffull << 52);
    return within(exact, ulps * 0x1p-23 * power_below);
}

inline f32 approximate_lg2(f32 x) {
    const f64 exact = __builtin_log2(x);
    if (exact == (f32)exact) return exact;
    return x > 0.5f && x < 2 ? within(exact, 0x1p-22) : within_ulps(exact, 2);
}

// The double-precision estimates read and write only the upper 32 bits.
inline f64 upper_word(f64 x) {
    return __builtin_bit_cast(f64, x == x ? __builtin_bit_cast(u64, x) >> 32 << 32 : 0x7fffffffull << 32);
}
