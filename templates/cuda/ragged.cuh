// Access along an axis of run-time size, whose rows may start and end anywhere.

//@ opaque
// Hides how a global address was computed. From some sums, the compiler splits the first vector store into scalar ones.
template <class T> DEVICE T* opaque(T* p) {
#ifndef OPGEN_SIM
    asm("" : "+l"(p));
    __builtin_assume(__isGlobal(p));
#endif
    return p;
}

//@ pinned
// Has x computed by now, and what follows from it no sooner. So no work moves into a branch, or out of a rare one.
template <class T> DEVICE T pinned(T x) {
#ifndef OPGEN_SIM
    UNROLL for (int i = 0; i < sizeof x / 4; ++i) asm volatile("" : "+r"(reinterpret_cast<int*>(&x)[i]));
#endif
    return x;
}

//@ Stage
// Along a row of run-time width, LANES neighbouring threads have a vector each. If the row is misaligned, or ends
// inside one, they take turns to move neighbouring elements, and sort them in a stage. So accesses stay coalesced and
// each element keeps its thread: neither strides nor padding change a bit of a sum.
template <int LANES, int BYTES> struct Stage { unsigned char bytes[LANES * BYTES]; };

//@ misalignment
#ifndef OPGEN_SIM
DEVICE unsigned misalignment(const void* p, unsigned bytes) { return reinterpret_cast<unsigned long long>(p) & (bytes - 1); }
#endif

//@ TAKE_TURNS
#ifndef OPGEN_SIM
constexpr bool TAKE_TURNS = true;  // a plain simulated launch is quicker if each lane moves its own elements
#endif

//@ in_vectors
// `left` counts the elements from a thread's first to the row's end. All the lanes of a stage get the same answer.
template <int N, int COUNT, int LANES, class S> DEVICE bool in_vectors(const S* first, int left) {
    const unsigned length = min(left + int(threadIdx.x % LANES) * N, COUNT * LANES * N);
    return (misalignment(first, N * sizeof(S)) % 16 | length % N) == 0;
}

//@ Turns
// Turns start at sectors, so in the first one some lanes wrap round to the stage's last elements.
template <int N, int LANES, class S> struct Turns {
    static constexpr int TAKERS = TAKE_TURNS ? LANES : 1;
    S* own;  // the thread's vector in its stage
    int start, wrap;  // counted from there
    unsigned lanes;
    template <int BYTES> DEVICE Turns(Stage<LANES, BYTES>* stages, const S* first) {
        const unsigned thread = pinned(threadIdx.x), lane = thread % TAKERS;
        const unsigned skew = misalignment(first - lane * N, 32) / sizeof(S) % TAKERS;
        own = reinterpret_cast<S*>(stages + thread / LANES) + thread % LANES * N;
        start = lane - skew - lane * N;
        wrap = lane < skew ? TAKERS * N : 0;
        lanes = ~0u >> (32 - TAKERS) << (thread - lane) % 32;
    }
    DEVICE int at(int turn) const { return turn ? turn * TAKERS : wrap; }
};

//@ read_words_upto
// COUNT vectors of N elements, as Words, with 0 past the row's end.
template <int N, int COUNT, class Word, class T, class S, int LANES, int BYTES>
DEVICE void read_words_upto(T* to, const S* first, int left, Stage<LANES, BYTES>* stages, int line) {
    constexpr int WORDS = N * sizeof(S) / sizeof(Word), APART = LANES * N;
    const auto take = [&](int i, const S* p) { read<WORDS>(to + i * WORDS, reinterpret_cast<const Word*>(p), line); };
    UNROLL for (int i = 0; i < COUNT * WORDS; ++i) to[i] = T();
    const bool vectors = in_vectors<N, COUNT, LANES>(first, left);
    if (__builtin_expect(vectors && left > (COUNT - 1) * APART, true)) {
        UNROLL for (int i = 0; i < COUNT; ++i) take(i, first + i * APART);
    } else if (vectors) {
        UNROLL for (int i = 0; i < COUNT - 1; ++i) if (i * APART < left) take(i, first + i * APART);
    } else {
        const Turns<N, LANES, S> turns(stages, first);
        first = opaque(first + turns.start);
        left = pinned(left - turns.start);
        UNROLL for (int i = 0; i < COUNT; ++i) {
            S moved[N];
            UNROLL for (int j = 0; j < N; ++j) {
                const int at = turns.at(j) + i * APART;
                moved[j] = at < left ? load(first + at, line) : S();
            }
            __syncwarp(turns.lanes);
            UNROLL for (int j = 0; j < N; ++j) store(turns.own + turns.start + turns.at(j), moved[j], line);
            __syncwarp(turns.lanes);
            take(i, turns.own);
        }
    }
}

//@ read_upto
template <int N, int COUNT, class T, class S, class Stages>
DEVICE void read_upto(T* to, const S* first, int left, Stages stages, int line = CALLER) {
    read_words_upto<N, COUNT, S>(to, first, left, stages, line);
}

//@ read_halves_upto
// Unpacks after the branches, so that the next load need not wait for this one.
template <int N, int COUNT, class T, class S, class Stages>
DEVICE void read_halves_upto(T* to, const S* first, int left, Stages stages, int line = CALLER) {
    unsigned pairs[COUNT * N / 2];
    read_words_upto<N, COUNT, unsigned>(pairs, first, left, stages, line);
    unpack<COUNT * N>(to, pairs, S());
}

//@ write_upto
template <int N, int COUNT, class S, class T, int LANES, int BYTES>
DEVICE void write_upto(S* first, const T* from, int left, Stage<LANES, BYTES>* stages, int line = CALLER) {
    constexpr int APART = LANES * N;
    first = opaque(first);
    const bool vectors = in_vectors<N, COUNT, LANES>(first, left);
    if (__builtin_expect(vectors && left > (COUNT - 1) * APART, true)) {
        UNROLL for (int i = 0; i < COUNT; ++i) write<N>(first + i * APART, from + i * N, line);
    } else if (vectors) {
        UNROLL for (int i = 0; i < COUNT - 1; ++i) if (i * APART < left) write<N>(first + i * APART, from + i * N, line);
    } else {
        const Turns<N, LANES, S> turns(stages, first);
        first = opaque(first + turns.start);
        left = pinned(left - turns.start);
        UNROLL for (int i = 0; i < COUNT; ++i) {
            __syncwarp(turns.lanes);
            write<N>(turns.own, from + i * N, line);
            __syncwarp(turns.lanes);
            UNROLL for (int j = 0; j < N; ++j) {
                const int at = turns.at(j) + i * APART;
                if (at < left) store(first + at, load(turns.own + turns.start + turns.at(j), line), line);
            }
        }
    }
}
