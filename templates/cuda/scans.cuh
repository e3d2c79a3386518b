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
// The step h -> a * h + b. IDLE is the a that changes nothing, and `both` the a of two steps in a row.
struct Decays {
    static constexpr int IDLE = 1;
    template <class T> DEVICE static T step(T a, T h, T b) { return a * h + b; }
    template <class T> DEVICE static T both(T first, T a) { return a * first; }
};

//@ Resets
// The step h -> a * h + b, where a = 0 drops h whatever it is.
struct Resets {
    static constexpr int IDLE = 1;
    template <class T> DEVICE static T step(T a, T h, T b) { return a == 0 ? b : a * h + b; }
    template <class T> DEVICE static T both(T first, T a) { return a == 0 || first == 0 ? 0 : a * first; }
};

//@ Increments
// The step h -> h + a * h + b. Kept apart from the 1, a small a loses no digits.
struct Increments {
    static constexpr int IDLE = 0;
    template <class T> DEVICE static T step(T a, T h, T b) { return h + (a * h + b); }
    template <class T> DEVICE static T both(T first, T a) { return first + (a * first + a); }
};

//@ Affine
// Several steps as one. A product of many decays may overflow where no single step does, so h = 0 gives b.
template <class Form, class T> struct alignas(2 * sizeof(T)) Affine {
    T a, b;
    DEVICE T operator()(T h) const { return h == 0 ? b : Form::step(a, h, b); }
    DEVICE Affine after(Affine first) const { return {Form::both(first.a, a), (*this)(first.b)}; }
};

//@ affine_scan
// For steps of one Form from h = carry, replaces each b by the h that its step starts from.
template <int N, int COUNT, unsigned LANES, unsigned TILES, bool REVERSE, class Form, class T>
DEVICE void affine_scan(T* b, const T* a, T& carry, T* shared = nullptr) {
    using Order = Tiles<LANES, TILES, REVERSE>;
    using Map = Affine<Form, T>;
    const auto at = [](int i) { return REVERSE ? COUNT * N - 1 - i : i; };
    Map tile = {Form::IDLE, 0}, earlier[COUNT];  // all of the tile's steps, and those before each of the thread's vectors
    UNROLL for (int v = 0; v < COUNT; ++v) {
        Map own = {Form::IDLE, 0};
        UNROLL for (int i = v * N; i < v * N + N; ++i) {
            own = {Form::both(own.a, a[at(i)]), Form::step(a[at(i)], own.b, b[at(i)])};
        }
        Map lanes = {Form::IDLE, 0};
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
            const T next = Form::step(a[at(i)], h, b[at(i)]);
            b[at(i)] = h;
            h = next;
        }
    }
}
