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

//@ Affine
// The map h -> a * h + b. A product of many decays may overflow where no single step does, so h = 0 gives b.
// With RESETS, a = 0 stands for a step that drops h, whatever h is.
template <class T, bool RESETS> struct alignas(2 * sizeof(T)) Affine {
    T a, b;
    DEVICE bool resets() const { return RESETS && a == 0; }
    DEVICE T operator()(T h) const { return h == 0 || resets() ? b : a * h + b; }
    DEVICE Affine after(Affine first) const { return {resets() || first.resets() ? 0 : a * first.a, (*this)(first.b)}; }
};

//@ affine_scan
// For the steps h = a * h + b from h = carry, replaces each b by the h that its step starts from.
template <int N, int COUNT, unsigned LANES, unsigned TILES, bool REVERSE, bool RESETS = false, class T>
DEVICE void affine_scan(T* b, const T* a, T& carry, T* shared = nullptr) {
    using Order = Tiles<LANES, TILES, REVERSE>;
    using Map = Affine<T, RESETS>;
    const auto at = [](int i) { return REVERSE ? COUNT * N - 1 - i : i; };
    Map tile = {1, 0}, earlier[COUNT];  // all of the tile's steps, and those before each of the thread's vectors
    UNROLL for (int v = 0; v < COUNT; ++v) {
        Map own = {1, 0};
        UNROLL for (int i = v * N; i < v * N + N; ++i) {
            const Map step = {a[at(i)], b[at(i)]};
            own = RESETS ? step.after(own) : Map{step.a * own.a, step.a * own.b + step.b};
        }
        Map lanes = {1, 0};
        UNROLL for (int bit = 1; bit <= LANES; bit *= 2) {
            const Map other = {swap_lanes(own.a, bit), swap_lanes(own.b, bit)};
            const bool later = bool(threadIdx.x & bit) != REVERSE;
            if (later) lanes = lanes.after(other);
            own = later ? own.after(other) : other.after(own);
        }
        earlier[v] = v ? lanes.after(tile) : lanes;
        tile = v ? own.after(tile) : own;
    }
    T before = carry;
    if constexpr (TILES != 0) {
        Map* const tiles = reinterpret_cast<Map*>(shared);
        if ((threadIdx.x & LANES) == 0) store(tiles + Order::slot(Order::own()), tile);
        __syncthreads();
        UNROLL for (int n = 0; n < Order::COUNT; ++n) {
            if (Order::nth(n) == Order::own()) before = carry;
            carry = load(tiles + Order::slot(Order::nth(n)))(carry);
        }
        __syncthreads();
    } else {
        carry = tile(carry);
    }
    UNROLL for (int v = 0; v < COUNT; ++v) {
        T h = LANES || v ? earlier[v](before) : before;
        UNROLL for (int i = v * N; i < v * N + N; ++i) {
            const T next = RESETS && a[at(i)] == 0 ? b[at(i)] : a[at(i)] * h + b[at(i)];
            b[at(i)] = h;
            h = next;
        }
    }
}
