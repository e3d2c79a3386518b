// Access along an axis of run-time size, whose rows may start and end anywhere.

//@ opaque
// Hides how a global address was computed. From some sums, the compiler splits the first vector store into scalar ones.
template <class T> DEVICE T* opaque(T* p) {
    const void* address = p;  // NVRTC 13.0 miscompiles __isGlobal of a pointer to a struct of one byte
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return (T*)address;
}

//@ pinned
// An optimization barrier: stops the compiler from moving x's computation into or out of a branch.
template <class T> DEVICE T pinned(T x) {
    UNROLL for (int i = 0; i < sizeof x / 4; ++i) asm volatile("" : "+r"(reinterpret_cast<int*>(&x)[i]));
    return x;
}

//@ misalignment
DEVICE unsigned misalignment(const void* p, unsigned bytes) { return reinterpret_cast<unsigned long long>(p) & (bytes - 1); }

//@ in_vectors
// `left` counts the elements from a thread's first to the row's end. All LANES neighbouring threads get the same answer.
template <int N, int COUNT, int LANES, class S> DEVICE bool in_vectors(const S* first, int left) {
    const unsigned length = min(left + int(threadIdx.x % LANES) * N, COUNT * LANES * N);
    return (misalignment(first, N * sizeof(S)) % 16 | length % N) == 0;
}

//@ Staging
// Along a row of run-time width, LANES neighbouring threads own a vector of N elements each. If the row is misaligned, or
// ends inside a vector, they move it with N coalesced scalar accesses, and redistribute it through shared memory, where
// each has a SLOT of bytes. Each element keeps its thread, so neither strides nor padding change a bit of a sum.
// The accesses start at sector boundaries, so in the first one some lanes wrap round to the last elements.
template <int N, int LANES, int SLOT, class S> struct Staging {
    S* own;  // the thread's vector in shared memory
    int start, wrap;  // counted from there
    unsigned lanes;
    DEVICE Staging(unsigned char* shared, const S* first) {
        const unsigned thread = pinned(threadIdx.x), lane = thread % LANES;
        const unsigned skew = misalignment(first - lane * N, 32) / sizeof(S) % LANES;
        own = reinterpret_cast<S*>(shared + thread / LANES * (LANES * SLOT)) + lane * N;
        start = lane - skew - lane * N;
        wrap = lane < skew ? LANES * N : 0;
        lanes = ~0u >> (32 - LANES) << (thread - lane) % 32;
    }
    DEVICE int at(int access) const { return access ? access * LANES : wrap; }
};

//@ load_ragged_words
// COUNT vectors of N elements, as Words, with 0 past the row's end.
template <int N, int COUNT, int LANES, int SLOT, class Word, class T, class S>
DEVICE void load_ragged_words(T* to, const S* first, int left, unsigned char* shared) {
    constexpr int WORDS = N * sizeof(S) / sizeof(Word), APART = LANES * N;
    const auto take = [&](int i, const S* p) { load_vector<WORDS>(to + i * WORDS, reinterpret_cast<const Word*>(p)); };
    UNROLL for (int i = 0; i < COUNT * WORDS; ++i) to[i] = T();
    const bool vectors = in_vectors<N, COUNT, LANES>(first, left);
    if (__builtin_expect(vectors && left > (COUNT - 1) * APART, true)) {
        UNROLL for (int i = 0; i < COUNT; ++i) take(i, first + i * APART);
    } else if (vectors) {
        UNROLL for (int i = 0; i < COUNT - 1; ++i) if (i * APART < left) take(i, first + i * APART);
    } else {
        const Staging<N, LANES, SLOT, S> staging(shared, first);
        first = opaque(first + staging.start);
        left = pinned(left - staging.start);
        UNROLL for (int i = 0; i < COUNT; ++i) {
            S moved[N];
            UNROLL for (int j = 0; j < N; ++j) {
                const int at = staging.at(j) + i * APART;
                moved[j] = at < left ? load(first + at) : S();
            }
            __syncwarp(staging.lanes);
            UNROLL for (int j = 0; j < N; ++j) store(staging.own + staging.start + staging.at(j), moved[j]);
            __syncwarp(staging.lanes);
            take(i, staging.own);
        }
    }
}

//@ load_ragged
template <int N, int COUNT, int LANES, int SLOT, class T, class S>
DEVICE void load_ragged(T* to, const S* first, int left, unsigned char* shared) {
    load_ragged_words<N, COUNT, LANES, SLOT, S>(to, first, left, shared);
}

//@ load_ragged_halves
// Unpacks after the branches, so that the next load need not wait for this one.
template <int N, int COUNT, int LANES, int SLOT, class T, class S>
DEVICE void load_ragged_halves(T* to, const S* first, int left, unsigned char* shared) {
    unsigned pairs[COUNT * N / 2];
    load_ragged_words<N, COUNT, LANES, SLOT, unsigned>(pairs, first, left, shared);
    unpack<COUNT * N>(to, pairs, S());
}

//@ store_ragged
template <int N, int COUNT, int LANES, int SLOT, class S, class T>
DEVICE void store_ragged(S* first, const T* from, int left, unsigned char* shared) {
    constexpr int APART = LANES * N;
    first = opaque(first);
    const bool vectors = in_vectors<N, COUNT, LANES>(first, left);
    if (__builtin_expect(vectors && left > (COUNT - 1) * APART, true)) {
        UNROLL for (int i = 0; i < COUNT; ++i) store_vector<N>(first + i * APART, from + i * N);
    } else if (vectors) {
        UNROLL for (int i = 0; i < COUNT - 1; ++i) if (i * APART < left) store_vector<N>(first + i * APART, from + i * N);
    } else {
        const Staging<N, LANES, SLOT, S> staging(shared, first);
        first = opaque(first + staging.start);
        left = pinned(left - staging.start);
        UNROLL for (int i = 0; i < COUNT; ++i) {
            __syncwarp(staging.lanes);
            store_vector<N>(staging.own, from + i * N);
            __syncwarp(staging.lanes);
            UNROLL for (int j = 0; j < N; ++j) {
                const int at = staging.at(j) + i * APART;
                if (at < left) store(first + at, load(staging.own + staging.start + staging.at(j)));
            }
        }
    }
}

//@ widened
// A stored element as a number: through to_float if its type has one.
template <class S> DEVICE auto widened(S x, int) -> decltype(to_float(x)) { return to_float(x); }
template <class S> DEVICE S widened(S x, long) { return x; }

//@ load_up_to
// N neighbouring elements, of which only the first `left` may exist: as a vector if they all do and it is aligned.
template <int N, class T, class S> DEVICE void load_up_to(T* to, const S* from, int left) {
    if (left >= N && misalignment(from, N * sizeof(S)) % 16 == 0) return load_vector<N>(to, from);
    UNROLL for (int i = 0; i < N; ++i) to[i] = i < left ? widened(load(from + i), 0) : 0;
}

//@ store_up_to
template <int N, class S, class T> DEVICE void store_up_to(S* to, const T* from, int left) {
    if (left >= N && misalignment(to, N * sizeof(S)) % 16 == 0) return store_vector<N>(opaque(to), from);
    UNROLL for (int i = 0; i < N; ++i) if (i < left) store(to + i, round_to<S>(from[i]));
}
