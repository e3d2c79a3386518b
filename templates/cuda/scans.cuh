// Scans that threads share. A thread holds COUNT vectors of N steps. The vectors of the lanes in the bits of LANES make
// one tile, and the threads that differ in the bits of TILES hold the tiles that follow it.

//@ Tiles
// The tiles of one scan in a block, and their slots in shared memory.
template <unsigned LANES, unsigned TILES, bool REVERSE> struct Tiles {
    static constexpr int APART = TILES ? TILES & -TILES : 1, COUNT = TILES / APART + 1;
    DEVICE static int nth(int n) { return REVERSE ? COUNT - 1 - n : n; }  // in the order of the scan
    DEVICE static int own() { return (threadIdx.x & TILES) / APART; }
    DEVICE static int slot(int tile) { return ((threadIdx.x & ~TILES) + tile * APART) / (LANES + 1); }
};

//@ prefix_sum
// An inclusive prefix sum, in place, going on from `carry`. Each level adds the last sum of a block to every sum of the
// next. So the sums of terms that are not negative never fall, and a term of 0 repeats the sum before it, bit for bit.
template <int N, int COUNT, unsigned LANES, unsigned TILES, bool REVERSE, class T>
DEVICE void prefix_sum(T* x, T& carry, T* shared = nullptr) {
    using Order = Tiles<LANES, TILES, REVERSE>;
    const auto at = [x](int i) -> T& { return x[REVERSE ? COUNT * N - 1 - i : i]; };
    T tile = 0;
    UNROLL for (int i = 0; i < COUNT * N; i += N) {
        UNROLL for (int j = 1; j < N; ++j) at(i + j) += at(i + j - 1);
        T total = at(i + N - 1);
        UNROLL for (int bit = 1; bit <= LANES; bit *= 2) {
            const T other = swap_lanes(total, bit);
            const bool later = bool(threadIdx.x & bit) != REVERSE;
            UNROLL for (int j = 0; j < N; ++j) if (later) at(i + j) += other;
            total += other;
        }
        UNROLL for (int j = 0; j < N; ++j) if (i) at(i + j) += tile;
        tile = i ? tile + total : total;
    }
    T before = carry;
    if constexpr (TILES != 0) {
        if ((threadIdx.x & LANES) == 0) store(shared + Order::slot(Order::own()), tile);
        __syncthreads();
        UNROLL for (int n = 0; n < Order::COUNT; ++n) {
            if (Order::nth(n) == Order::own()) before = carry;
            carry += load(shared + Order::slot(Order::nth(n)));
        }
        __syncthreads();
    } else {
        carry += tile;
    }
    UNROLL for (int i = 0; i < COUNT * N; ++i) x[i] += before;
}

//@ Decays
// The step h -> a * h + b. IDLE and `nothing` are the a and the b that leave h alone, and `both` is the a of two steps in
// a row. `scale` follows the magnitude of h's terms, to which its rounding error is proportional.
struct Decays {
    static constexpr int IDLE = 1;
    template <class T> DEVICE static T nothing() { return 0; }
    template <class T> DEVICE static T step(T a, T h, T b) { return a * h + b; }
    template <class T> DEVICE static T both(T first, T a) { return a * first; }
    template <class T> DEVICE static T scale(T last, T a, T, T b) { return fma(fabs(a), last, fabs(b)); }
};

//@ Resets
// The step h -> a * h + b, where a = 0 drops h whatever it is.
struct Resets : Decays {
    template <class T> DEVICE static T step(T a, T h, T b) { return a == 0 ? b : a * h + b; }
};

//@ Increments
// The step h -> h + a * h + b. Kept apart from the 1, a small a loses no digits.
struct Increments {
    static constexpr int IDLE = 0;
    template <class T> DEVICE static T nothing() { return 0; }
    template <class T> DEVICE static T step(T a, T h, T b) { return h + (a * h + b); }
    template <class T> DEVICE static T both(T first, T a) { return first + (a * first + a); }
    template <class T> DEVICE static T scale(T last, T a, T h, T b) { return fmax(fabs(h), fma(fabs(1 + a), last, fabs(b))); }
};

//@ Maxima
// The step h -> max(h + a, b), in which a NaN wins.
struct Maxima {
    static constexpr int IDLE = 0;
    template <class T> DEVICE static T nothing() { return -INF; }
    template <class T> DEVICE static T step(T a, T h, T b) { return h + a <= b || b != b ? b : h + a; }
    template <class T> DEVICE static T both(T first, T a) { return first + a; }
    template <class T> DEVICE static T scale(T last, T a, T, T) { return last + fabs(a); }
};

//@ Affine
// Several steps as one.
template <class Form, class T> struct alignas(2 * sizeof(T)) Affine {
    T a, b;
    DEVICE T operator()(T h) const { return Form::step(a, h, b); }
    DEVICE Affine after(Affine first) const { return {Form::both(first.a, a), (*this)(first.b)}; }
};

//@ same
template <class T> DEVICE bool same(T x, T y) { return x == y || (x != x && y != y); }

//@ within_rounding
// Whether x and y differ by at most 16 units in the last place of `scale`, or by a subnormal number.
template <class T> DEVICE bool within_rounding(T x, T y, T scale) {
    constexpr T RELATIVE = sizeof(T) == 4 ? 0x1p-19 : 0x1p-48, SUBNORMAL = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
    return fabs(x - y) < fma(RELATIVE, scale, SUBNORMAL) || same(x, y);
}

//@ scan_tile
// Fills h with the carry before each step of a tile, and returns the carry after the tile. The composed maps give each
// vector's first carry, and the one after the tile. Composing can overflow, underflow or cancel where single steps do
// not, so each vector's own steps must lead to the next one's start. If they do not, the tile takes its steps in order.
template <int N, int COUNT, unsigned LANES, bool REVERSE, class Form, class T>
DEVICE T scan_tile(T* h, const T* a, const T* b, const Affine<Form, T>* maps, T before) {
    constexpr int NEXT = REVERSE ? -1 : 1, FIRST = REVERSE ? LANES : 0;
    const int lane = threadIdx.x & LANES;
    const auto from_lane = [](T x, int source) { return LANES ? __shfl_sync(0xffffffff, x, source, LANES + 1) : x; };
    const auto any_lane = [](bool x) { return LANES ? __any_sync(0xffffffff, x) : x; };
    T x, scale;
    const auto take_steps = [&](int v) {
        scale = fabs(x);
        UNROLL for (int j = v * N; j < v * N + N; ++j) {
            const int i = REVERSE ? COUNT * N - 1 - j : j;
            h[i] = x;
            scale = Form::scale(scale, a[i], x, b[i]);
            x = Form::step(a[i], x, b[i]);
        }
    };
    T start = LANES ? maps[0](before) : before;
    bool wrong = false;
    UNROLL for (int v = 0; v < COUNT; ++v) {
        x = start;
        take_steps(v);
        const T following = maps[v + 1](before), next = from_lane(lane == FIRST ? following : start, lane + NEXT);
        const bool settled = Form::IDLE == 0 && x == before;  // the moving average of a constant stays exact
        wrong |= settled ? next != x : !within_rounding(x, next, scale);
        start = following;
    }
    if constexpr (LANES == 0 && COUNT == 1) return wrong ? x : start;
    if (!any_lane(wrong)) return start;

    // Each round settles at least one more lane. Other scans in the warp keep their results.
    if constexpr (LANES != 0) wrong = warp_any<LANES>(wrong);
    UNROLL for (int v = 0; v < COUNT; ++v) {
        for (T guess = before;;) {
            x = guess;
            if (wrong) take_steps(v);
            const T previous = from_lane(x, lane - NEXT);
            if (!any_lane(lane != FIRST && !same(guess, previous))) break;
            if (lane != FIRST) guess = previous;
        }
        before = from_lane(x, FIRST - NEXT);
    }
    return wrong ? before : start;
}

//@ affine_scan
// For steps of one Form from h = carry, replaces each b by the h that its step starts from.
template <int N, int COUNT, unsigned LANES, unsigned TILES, bool REVERSE, class Form, class T>
DEVICE void affine_scan(T* b, const T* a, T& carry, T* shared = nullptr) {
    using Order = Tiles<LANES, TILES, REVERSE>;
    using Map = Affine<Form, T>;
    const auto at = [](int i) { return REVERSE ? COUNT * N - 1 - i : i; };
    Map maps[COUNT + 1];  // the tile's steps before each of the thread's vectors, and then all of its steps
    Map& tile = maps[COUNT];
    UNROLL for (int v = 0; v < COUNT; ++v) {
        Map own = {a[at(v * N)], b[at(v * N)]}, lanes = {Form::IDLE, Form::template nothing<T>()};
        UNROLL for (int i = v * N + 1; i < v * N + N; ++i) own = Map{a[at(i)], b[at(i)]}.after(own);
        UNROLL for (int bit = 1; bit <= LANES; bit *= 2) {
            const Map other = {swap_lanes(own.a, bit), swap_lanes(own.b, bit)};
            const bool later = bool(threadIdx.x & bit) != REVERSE;
            if (later) lanes = lanes.after(other);
            own = later ? own.after(other) : other.after(own);
        }
        maps[v] = v ? lanes.after(tile) : lanes;
        tile = v ? own.after(tile) : own;
    }
    T h[COUNT * N];
    if constexpr (TILES == 0) {
        carry = scan_tile<N, COUNT, LANES, REVERSE>(h, a, b, maps, carry);
    } else {
        const auto slot = [shared](int tile) { return reinterpret_cast<Map*>(shared) + Order::slot(tile); };
        const int own = Order::own(), place = Order::nth(own);
        T before = carry;
        if ((threadIdx.x & LANES) == 0) store(slot(own), tile);
        __syncthreads();
        UNROLL for (int n = 0; n < Order::COUNT; ++n) {
            if (n == place) before = carry;
            carry = load(slot(Order::nth(n)))(carry);
        }
        // If a tile took its steps in order, the tiles after it start again from its result.
        for (T passed = tile(before);;) {
            const T after = scan_tile<N, COUNT, LANES, REVERSE>(h, a, b, maps, before);
            if (!__syncthreads_or(!same(after, passed))) break;
            passed = after;
            if ((threadIdx.x & LANES) == 0) store(&slot(own)->b, after);
            __syncthreads();
            if (place > 0) before = load(&slot(Order::nth(place - 1))->b);
            carry = load(&slot(Order::nth(Order::COUNT - 1))->b);
        }
    }
    UNROLL for (int i = 0; i < COUNT * N; ++i) b[i] = h[i];
}
