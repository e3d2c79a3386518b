// Counter-based random numbers.

//@ philox
// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) at the counter (quad, ordinal, 0).
DEVICE Vec<unsigned, 4> philox(unsigned long long key, unsigned ordinal, unsigned long long quad) {
    unsigned c0 = quad, c1 = quad >> 32, c2 = ordinal, c3 = 0, k0 = key, k1 = key >> 32;
    UNROLL for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
        const unsigned long long first = c0 * 0xD2511F53ULL, second = c2 * 0xCD9E8D57ULL;
        c0 = unsigned(second >> 32) ^ c1 ^ k0, c1 = second;
        c2 = unsigned(first >> 32) ^ c3 ^ k1, c3 = first;
    }
    return {{c0, c1, c2, c3}};
}

//@ draw_one
// Element `index` of a draw, in [0, 1).
DEVICE float draw_one(long long key, unsigned ordinal, unsigned long long index) {
    const Vec<unsigned, 4> words = philox(key, ordinal, index / 4);
    const unsigned word = index & 2 ? (index & 1 ? words.v[3] : words.v[2]) : (index & 1 ? words.v[1] : words.v[0]);
    return (word >> 8) * 0x1p-24f;
}

//@ draw
// N neighbouring elements of a draw, in [0, 1), with all four words of each block. N is a multiple of 4.
template <int N, class T> DEVICE void draw(T* to, long long key, unsigned ordinal, unsigned long long first) {
    unsigned words[N + 4] = {};
    const unsigned skip = first % 4;
    UNROLL for (int i = 0; i < N + 4; i += 4) {
        if (i == N && skip == 0) break;
        const Vec<unsigned, 4> block = philox(key, ordinal, first / 4 + i / 4);
        UNROLL for (int j = 0; j < 4; ++j) words[i + j] = block.v[j];
    }
    if (__builtin_expect(skip != 0, false)) {
        UNROLL for (int i = 0; i < N; ++i) words[i] = skip == 1 ? words[i + 1] : skip == 2 ? words[i + 2] : words[i + 3];
    }
    UNROLL for (int i = 0; i < N; ++i) to[i] = (words[i] >> 8) * 0x1p-24f;
}
