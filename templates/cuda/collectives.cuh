// What the threads of a row do together.

//@ Sum
struct Sum { template <class T> DEVICE static T of(T a, T b) { return a + b; } };

//@ Product
struct Product { template <class T> DEVICE static T of(T a, T b) { return a * b; } };

//@ Max
struct Max { template <class T> DEVICE static T of(T a, T b) { return max_nan(a, b); } };

//@ Min
struct Min { template <class T> DEVICE static T of(T a, T b) { return min_nan(a, b); } };

//@ Greatest
struct Greatest { template <class T> DEVICE static T of(T a, T b) { return a < b ? b : a; } };

//@ Least
struct Least { template <class T> DEVICE static T of(T a, T b) { return b < a ? b : a; } };

//@ tree_reduce
// Rounds less than a running sum does: 2^k equal terms add up exactly.
template <int N, class Op, class T> DEVICE T tree_reduce(const T* x) {
    if constexpr (N == 1) return *x;
    else return Op::of(tree_reduce<N / 2, Op>(x), tree_reduce<N - N / 2, Op>(x + N / 2));
}

//@ tree_sum
template <int N, class T> DEVICE T tree_sum(const T* x) { return T(0) + tree_reduce<N, Sum>(x); }

//@ WideKey
struct alignas(16) WideKey { unsigned long long high, low; };
DEVICE bool operator<(WideKey a, WideKey b) { return a.high < b.high || (a.high == b.high && a.low < b.low); }
DEVICE WideKey operator+(WideKey a, WideKey b) { return {a.high + b.high + (a.low + b.low < a.low), a.low + b.low}; }
DEVICE WideKey operator-(WideKey a, WideKey b) { return {a.high - b.high - (a.low < b.low), a.low - b.low}; }
DEVICE WideKey operator^(WideKey a, WideKey b) { return {a.high ^ b.high, a.low ^ b.low}; }

//@ swap_lanes
template <class T> DEVICE T swap_lanes(T x, int bit) { return __shfl_xor_sync(0xffffffff, x, bit); }

//@ swap_lanes & WideKey
DEVICE WideKey swap_lanes(WideKey x, int bit) { return {swap_lanes(x.high, bit), swap_lanes(x.low, bit)}; }

//@ warp_reduce
// Combines x over the lanes whose numbers differ only in the bits of MASK. Each of them gets the same result.
template <class Op, unsigned MASK, unsigned BIT = 16, class T> DEVICE T warp_reduce(T x) {
    if constexpr (MASK >= BIT) x = Op::of(x, swap_lanes(x, BIT));
    if constexpr (MASK % BIT != 0) x = warp_reduce<Op, MASK % BIT, BIT / 2>(x);
    return x;
}

//@ warp_reduce & block_reduce Max float
// One instruction finds a whole warp's greatest integer. These bits order as the floats do, with NaN highest.
template <> DEVICE float warp_reduce<Max, 31>(float x) {
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    return __int_as_float(ordered(__reduce_max_sync(0xffffffff, ordered(__float_as_int(max_nan(x, -INF))))));
}

//@ sync_group
// A barrier for an aligned group of THREADS, or with 0 for the whole block.
template <unsigned THREADS> DEVICE void sync_group() {
    if constexpr (THREADS == 0) __syncthreads();
    else asm volatile("bar.sync %0, %1;" : : "r"(1 + threadIdx.x / THREADS), "n"(THREADS) : "memory");
}

//@ block_reduce
// Combines x over whole warps, whose threads' numbers differ only in the bits of MASK. `of_warp` has a slot for each warp.
template <class Op, unsigned MASK, unsigned GROUP = 0, class T> DEVICE T block_reduce(T x, T* of_warp) {
    constexpr unsigned WARPS = MASK / 32, RUN = (WARPS + 1) & ~WARPS;
    constexpr int FEW = RUN * sizeof(T) < 16 ? RUN : 16 / sizeof(T);  // the neighbouring warps that one load takes
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    x = warp_reduce<Op, 31>(x);
    if (lane == 0) store(of_warp + warp, x);
    sync_group<GROUP>();
    const Vec<T, FEW> few = load_vec<FEW>(of_warp + ((warp & ~WARPS) | (lane & WARPS & ~(FEW - 1u))));
    sync_group<GROUP>();
    return warp_reduce<Op, WARPS & ~(FEW - 1u)>(tree_reduce<FEW, Op>(few.v));
}

//@ block_reduce_pair
// Two block reductions at once. Each half of a warp takes one, so they share shuffles and barriers.
template <class Op, unsigned MASK, unsigned GROUP = 0, class T> DEVICE void block_reduce_pair(T& a, T& b, T* of_half_warp) {
    constexpr unsigned WARPS = MASK / 32;
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, half = lane / 16;
    T x = warp_reduce<Op, 15>(Op::of(half ? b : a, swap_lanes(half ? a : b, 16)));
    if (lane % 16 == 0) store(of_half_warp + threadIdx.x / 16, x);
    sync_group<GROUP>();
    x = load(of_half_warp + ((warp & ~WARPS) | (lane & WARPS)) * 2 + half);
    sync_group<GROUP>();
    x = warp_reduce<Op, WARPS>(x);
    const T other = swap_lanes(x, 16);
    a = half ? other : x;
    b = half ? x : other;
}

//@ block_reduce_each
// Reduces N values, where MASK covers several warps but only some of their lanes. `slots` has WIDTH for each thread.
// Neighbouring lanes are combined first, as in tree_reduce, and then the warps in order.
template <int N, class Op, unsigned MASK, unsigned GROUP = 0, class T> DEVICE void block_reduce_each(T* x, T* slots) {
    constexpr int WIDTH = (N & -N) * sizeof(T) < 16 ? N & -N : 16 / sizeof(T);
    constexpr unsigned WARPS = MASK & ~31u;
    const T* const first = slots + (threadIdx.x & ~WARPS) * WIDTH;
    UNROLL for (int i = 0; i < N; i += WIDTH) {
        Vec<T, WIDTH> own;
        UNROLL for (int j = 0; j < WIDTH; ++j) own.v[j] = warp_reduce<Op, MASK & 16>(warp_reduce<Op, MASK & 8>(warp_reduce<Op, MASK & 7>(x[i + j])));
        store_vec(slots + threadIdx.x * WIDTH, own);
        sync_group<GROUP>();
        own = load_vec<WIDTH>(first);
        UNROLL for (unsigned other = WARPS & (~WARPS + 1); other; other = (other - WARPS) & WARPS) {  // each subset of the bits
            const Vec<T, WIDTH> more = load_vec<WIDTH>(first + other * WIDTH);
            UNROLL for (int j = 0; j < WIDTH; ++j) own.v[j] = Op::of(own.v[j], more.v[j]);
        }
        UNROLL for (int j = 0; j < WIDTH; ++j) x[i + j] = pinned(own.v[j]);  // or every term waits in a register
        sync_group<GROUP>();
    }
}

//@ block_reduce_strided
template <class Op, unsigned MASK, unsigned GROUP = 0, class T> DEVICE T block_reduce_strided(T x, T* slots) {
    block_reduce_each<1, Op, MASK, GROUP>(&x, slots);
    return x;
}

//@ block_reduce_in_order
// Reduces from first to last over the threads that differ in the bits of MASK, which are the block's highest.
template <class Op, unsigned MASK, class T> DEVICE T block_reduce_in_order(T x, T* slots) {
    constexpr unsigned APART = MASK & (~MASK + 1);
    store(slots + threadIdx.x, x);
    __syncthreads();
    x = load(slots + threadIdx.x % APART);
    UNROLL for (unsigned other = APART; other <= MASK; other += APART) x = Op::of(x, load(slots + threadIdx.x % APART + other));
    __syncthreads();
    return x;
}

//@ warp_any
// Whether x holds in any of the lanes whose numbers differ only in the bits of MASK.
template <unsigned MASK> DEVICE bool warp_any(bool x) {
    unsigned lanes = 1;
    UNROLL for (int bit = 1; bit < 32; bit *= 2) if (MASK & bit) lanes |= lanes << bit;
    return __ballot_sync(0xffffffff, x) & lanes << (threadIdx.x % 32 & ~MASK);
}

//@ sort_keys
// Parberry's pairwise network, greatest first. Of the known networks it shrinks most when only the best few are read.
template <int N, class T> DEVICE void sort_keys(T* keys) {
    const auto order = [keys](int i, int j) {
        const T a = keys[i], b = keys[j];
        keys[i] = a < b ? b : a;
        keys[j] = sizeof(T) > 4 ? a ^ b ^ keys[i] : a < b ? a : b;  // a wide minimum would compare again
    };
    UNROLL for (int bit = 1; bit < N; bit *= 2) {
        UNROLL for (int i = 0; i < N; ++i) if (!(i & bit) && i + bit < N) order(i, i + bit);
    }
    UNROLL for (int bit = 16; bit > 0; bit /= 2) {
        UNROLL for (int far = 32; far > 1; far /= 2) {
            if (far <= bit || far >= N) continue;
            UNROLL for (int i = 0; i < N; ++i) if ((i & bit) && i + far - bit < N) order(i, i + far - bit);
        }
    }
}

//@ drop_winner
// From N sorted keys, if it is among them.
template <int N, class T> DEVICE void drop_winner(T* keys, T winner) {
    const bool lost = keys[0] < winner;
    UNROLL for (int i = 0; i < N; ++i) keys[i] = lost ? keys[i] : i + 1 < N ? keys[i + 1] : T();
}

//@ ranked & float
// Bits that order as top-k does: NaN highest, and -0 equal to 0.
DEVICE unsigned ranked(float x) {
    const int bits = __float_as_int(max_nan(x + 0.0f, -INF));  // which makes any NaN 0x7fffffff
    return bits ^ (bits >> 31 | 0x80000000);
}

//@ ranked & double
DEVICE unsigned long long ranked(double x) {
    const long long bits = __double_as_longlong(x + 0.0);
    return x != x ? ~0ULL : bits ^ (bits >> 63 | 1ULL << 63);
}

//@ ranked_integer
DEVICE unsigned ranked_integer(int x) { return x ^ 0x80000000; }
DEVICE unsigned long long ranked_integer(long long x) { return x ^ 1ULL << 63; }

//@ short_key
// A key holds a rank above an inverted index, so the greatest key is the first of the highest values. A value that
// was stored in 16 bits leaves room for the index in the bits of INDEX.
template <unsigned INDEX> DEVICE unsigned short_key(unsigned rank, int index) { return (rank | INDEX) - index; }

//@ long_key
// A key holds a rank above an inverted index, so the greatest key is the first of the highest values.
DEVICE unsigned long long long_key(unsigned rank, int index) { return (unsigned long long)rank << 32 | ~unsigned(index); }

//@ wide_key
// A key holds a rank above an inverted index, so the greatest key is the first of the highest values.
DEVICE WideKey wide_key(unsigned long long rank, int index) { return {rank, ~unsigned(index)}; }

//@ key_index
template <unsigned INDEX = ~0u> DEVICE int key_index(unsigned long long key) { return ~unsigned(key) & INDEX; }

//@ key_index & WideKey
DEVICE int key_index(WideKey key) { return ~unsigned(key.low); }

//@ greater_key
template <class T> DEVICE T greater_key(T a, T b) { return a < b ? b : a; }
