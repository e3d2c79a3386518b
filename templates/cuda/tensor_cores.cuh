// Products of tiles on tensor cores, and the copies that bring tiles to shared memory.
//
// A warp holds a float matrix as mma.sync lays out its result: register [i][j] of lane l is the element in row
// 8 * i + l / 4 and column 8 * (j / 2) + 2 * (l % 4) + j % 2.

//@ copy_async
// Starts to copy 16 bytes from global to shared memory. Unless `present`, it reads nothing and writes zeros.
template <class T> DEVICE void copy_async(T* to, const T* from, bool present) {
    const unsigned shared = __cvta_generic_to_shared(to);
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent; }"
                 : : "r"(shared), "l"(from), "r"(unsigned(present)) : "memory");
}

//@ wait_for_copies
// For this thread's own. Other threads see them after a barrier.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

//@ load_row
// Eight neighbouring threads start to copy one row of a tile, each from its own first 8 elements. It has zeros from
// `columns` on, or throughout unless it is `present`.
template <int WIDTH, class T> DEVICE void load_row(T* to, const T* from, bool present, int columns) {
    const int column = threadIdx.x % 8 * 8;
    UNROLL for (int j = 0; j < WIDTH; j += 64) {
        if (j + 64 <= WIDTH || column < WIDTH - j) copy_async(to + j, from + j, present && column < columns - j);
    }
}

//@ copy_offset
// From a tile's first element to the first that this thread copies.
DEVICE long long copy_offset(long long stride) { return threadIdx.x / 8 * stride + threadIdx.x % 8 * 8; }

//@ load_tile
// The block starts to copy a tile, with zeros past `rows` and `columns`. In shared memory each row has 8 elements of
// padding, which puts any 8 consecutive rows in different banks. `from` is this thread's first element.
template <int ROWS, int WIDTH, int THREADS, class T>
DEVICE void load_tile(T* tile, const T* from, long long stride, int rows, int columns = WIDTH) {
    const int row = threadIdx.x / 8;
    tile += row * (WIDTH + 8) + threadIdx.x % 8 * 8;
    UNROLL for (int i = 0; i < ROWS; i += THREADS / 8, from += THREADS / 8 * stride) {
        from = opaque(from);  // or each row's address would take a 64-bit multiplication
        load_row<WIDTH>(tile + i * (WIDTH + 8), from, row < rows - i, columns);
    }
}

//@ KMajor
// The strides of a tile whose contracted axis is contiguous.
template <int STRIDE> struct KMajor { static constexpr int OUTER = STRIDE, DEPTH = 1; };

//@ MNMajor
// The strides of a tile whose other axis is contiguous.
template <int STRIDE> struct MNMajor { static constexpr int OUTER = 1, DEPTH = STRIDE; };

//@ load_matrices
// Four 8 x 8 matrices from shared memory, one into each register. Each lane gives the address of one row.
template <bool TRANSPOSED, class T> DEVICE void load_matrices(unsigned* to, const T* row) {
    const unsigned shared = __cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared) : "memory");
    }
}

//@ load_fragments
// A 16 x 16 part of a tile, as one left operand of mma or as two right ones.
template <class Layout, bool LEFT, class T> DEVICE void load_fragments(unsigned* to, const T* tile, int outer, int depth) {
    constexpr bool TRANSPOSED = Layout::DEPTH > 1;
    const int row = threadIdx.x % 8, odd = threadIdx.x & 8, high = (threadIdx.x & 16) / 2;
    const int own_outer = (LEFT ? odd : high) + (TRANSPOSED ? 0 : row);
    const int own_depth = (LEFT ? high : odd) + (TRANSPOSED ? row : 0);
    tile += own_outer * Layout::OUTER + own_depth * Layout::DEPTH;
    load_matrices<TRANSPOSED>(to, tile + outer * Layout::OUTER + depth * Layout::DEPTH);
}

//@ mma & bf16
// Adds a 16 x 16 times a 16 x 8 matrix to the warp's 16 x 8 sums, of which a lane has two in each of two rows.
DEVICE void mma(float* upper, float* lower, const unsigned* a, const unsigned* b, bf16) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

//@ mma & f16
// Adds a 16 x 16 times a 16 x 8 matrix to the warp's 16 x 8 sums, of which a lane has two in each of two rows.
DEVICE void mma(float* upper, float* lower, const unsigned* a, const unsigned* b, f16) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

//@ multiply_step
// Sixteen terms of a product, from `depth` on. The two words of `keep` mask the right operand's registers.
template <int ROWS, int COLUMNS, class Right, class T>
DEVICE void multiply_step(float* sums, const unsigned* left, const T* right, int depth, const unsigned* keep) {
    UNROLL for (int n = 0; n < COLUMNS; n += 16) {
        unsigned b[4];
        load_fragments<Right, false>(b, right, n, depth);
        UNROLL for (int i = 0; i < 4; ++i) b[i] &= keep[i % 2];
        UNROLL for (int m = 0; m < ROWS / 16; ++m) {
            float* const upper = sums + m * (COLUMNS / 2) + n / 4;
            mma(upper, upper + COLUMNS / 4, left + 4 * m, b, T());
            if (n + 8 < COLUMNS) mma(upper + 2, upper + COLUMNS / 4 + 2, left + 4 * m, b + 2, T());
        }
    }
}

//@ multiply_tiles
// The warp's ROWS x COLUMNS sums += left * right, both in shared memory.
template <int ROWS, int COLUMNS, int DEPTH, class Left, class Right, class T>
DEVICE void multiply_tiles(float* sums, const T* left, const T* right) {
    const unsigned all[2] = {~0u, ~0u};
    UNROLL for (int k = 0; k < DEPTH; k += 16) {
        unsigned a[ROWS / 4];
        UNROLL for (int m = 0; m < ROWS; m += 16) load_fragments<Left, true>(a + m / 4, left, m, k);
        multiply_step<ROWS, COLUMNS, Right>(sums, a, right, k, all);
    }
}

//@ pack_pair & bf16
DEVICE unsigned pack_pair(const float* pair, bf16) { return pack_bf16(pair[0], pair[1]); }

//@ pack_pair & f16
DEVICE unsigned pack_pair(const float* pair, f16) { return pack_f16(pair[0], pair[1]); }

//@ multiply_registers
// The same with the left operand in registers, which it rounds. Sums are laid out as a left operand is, so nothing moves.
// A row of `right` counts as 0 if `kept` has no bit for the lane's register along that axis.
template <int ROWS, int COLUMNS, int DEPTH, class Right, class T>
DEVICE void multiply_registers(float* sums, const float* left, const T* right, unsigned kept = ~0u) {
    UNROLL for (int k = 0; k < DEPTH; k += 16, kept = kept >> 4 | 0xf0000000) {
        unsigned a[ROWS / 4], keep[2];
        UNROLL for (int i = 0; i < ROWS / 4; ++i) {
            a[i] = pack_pair(left + (i / 4 * 2 + i % 2) * (DEPTH / 4) + k / 4 + (i & 2), T());
        }
        UNROLL for (int i = 0; i < 2; ++i) keep[i] = (kept >> 2 * i & 1) * 0xffff | (kept >> 2 * i & 2) * 0x7fff8000;
        multiply_step<ROWS, COLUMNS, Right>(sums, a, right, k, keep);
    }
}

//@ multiply_kept
// Leaving rows out takes two instructions for each mma and many registers, so a warp that keeps them all does not.
template <int ROWS, int COLUMNS, int DEPTH, class Right, class T>
DEVICE void multiply_kept(float* sums, const float* left, const T* right, unsigned kept, bool masked) {
    if (masked && __any_sync(0xffffffff, kept != ~0u)) multiply_registers<ROWS, COLUMNS, DEPTH, Right>(sums, left, right, kept);
    else multiply_registers<ROWS, COLUMNS, DEPTH, Right>(sums, left, right);
}

//@ as_branch
// Keeps a branch from being folded, with a test that always holds.
// In one long basic block the assembler would move loads up until it spills.
DEVICE bool as_branch(bool taken) { return taken && blockIdx.y == 0; }

//@ staged_column
// The column of a tile whose value lies in a slot of shared memory. So a lane finds four of its columns side by side.
DEVICE int staged_column(int slot) { return slot / 16 * 16 + slot % 4 / 2 * 8 + slot % 16 / 4 * 2 + slot % 2; }

//@ columns_in_use
// A bit for each of a lane's N columns, which is clear if no row of the warp uses that column.
template <int M, int N> DEVICE unsigned columns_in_use(const bool* used) {
    unsigned bits = ~0u << N;
    UNROLL for (int i = 0; i < M * N; ++i) bits |= unsigned(used[i]) << i % N;
    UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) bits |= swap_lanes(bits, lanes);
    return bits;
}

//@ group_of_tile
// Group g has the tiles from begin[g] / ROWS + g on, which are enough for its rows. Finds the group of one by bisection.
template <int ROWS> DEVICE long long group_of_tile(const long long* begin, long long groups, long long tile) {
    long long low = 0, high = groups;
    while (high - low > 1) {
        const long long middle = (low + high) / 2;
        if (load(begin + middle) / ROWS + middle <= tile) low = middle;
        else high = middle;
    }
    return low;
}
