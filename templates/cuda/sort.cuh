// Sorting a whole row.

//@ signed_rank & float
DEVICE int signed_rank(float x) { return ranked(x) ^ 0x80000000; }

//@ signed_rank & double
DEVICE long long signed_rank(double x) { return ranked(x) ^ 1ULL << 63; }

//@ block_sort
// A bitonic network, greatest first, over THREADS threads whose numbers differ from bit SHIFT up. Each has HELD keys in
// vectors of N, and pads them to COUNT, a power of two. Keys meet in registers, by shuffles, or across warps through
// `slots`, which has WIDTH for each thread.
template <int N, int HELD, int COUNT, int THREADS, int SHIFT, unsigned GROUP, class T>
DEVICE void block_sort(T* keys, T* slots = nullptr) {
    constexpr int WIDTH = COUNT * sizeof(T) < 16 ? COUNT : 16 / sizeof(T);
    const int thread = threadIdx.x >> SHIFT & (THREADS - 1);
    T own[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) own[i] = i < HELD ? keys[i] : T();

    NO_UNROLL for (int run = 2; run <= COUNT * THREADS; run *= 2) {  // runs of this length fall and rise in turn
        const auto falls = [=](int i) { return (((i / N * THREADS + thread) * N + i % N) & run) == 0; };
        const auto in_registers = [&](int bit) {
            UNROLL for (int i = 0; i < COUNT; ++i) {
                if (i & bit) continue;
                const T a = own[i], b = own[i | bit];
                const bool swap = (a < b) == falls(i);
                own[i] = swap ? b : a;
                own[i | bit] = swap ? a : b;
            }
        };
        UNROLL for (int bit = COUNT / 2; bit >= N; bit /= 2) if (bit * THREADS < run) in_registers(bit);
        NO_UNROLL for (int bit = min(run / N, THREADS) / 2; bit > 0; bit /= 2) {
            const auto meet = [&](int i, T other) {
                if ((own[i] < other) == (falls(i) == !(thread & bit))) own[i] = other;
            };
            if (THREADS << SHIFT <= 32 || bit << SHIFT < 32) {
                UNROLL for (int i = 0; i < COUNT; ++i) meet(i, swap_lanes(own[i], bit << SHIFT));
                continue;
            }
            UNROLL for (int i = 0; i < COUNT; i += WIDTH) {
                Vec<T, WIDTH> some;
                UNROLL for (int j = 0; j < WIDTH; ++j) some.v[j] = own[i + j];
                store_vec(slots + threadIdx.x * WIDTH, some);
                sync_group<GROUP>();
                some = load_vec<WIDTH>(slots + (threadIdx.x ^ bit << SHIFT) * WIDTH);
                sync_group<GROUP>();
                UNROLL for (int j = 0; j < WIDTH; ++j) meet(i + j, some.v[j]);
            }
        }
        UNROLL for (int bit = N / 2; bit > 0; bit /= 2) if (bit < run) in_registers(bit);
    }
    UNROLL for (int i = 0; i < HELD; ++i) keys[i] = own[i];
}
