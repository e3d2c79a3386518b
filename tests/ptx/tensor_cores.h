// cp.async, ldmatrix and mma.sync. Which lane holds which element is given by tables, from tensor_cores.py.
#pragma once

#include "threads.h"

// The target is undefined until the thread waits.
inline void start_copy(u64 to, u64 from, bool ignores_source, int line) {
    simt::Thread* thread = self();
    if (thread->n_copies == simt::MOST_COPIES) fail("the executor holds no more copies in flight.", line);
    const void* source = ignores_source ? nullptr : checked(from, 16, false, line);
    thread->services->copy(thread, (void*)to, false, line);
    *(u128*)to = ~(u128)0;
    thread->copies[thread->n_copies++] = {(void*)to, source};
}

inline void wait_all(int line) {
    for (simt::Thread* thread = self(); thread->n_copies;) {
        const simt::Copy& copy = thread->copies[--thread->n_copies];
        thread->services->copy(thread, copy.to, true, line);
        *(u128*)copy.to = copy.from ? *(const u128*)copy.from : 0;
    }
}

struct Holder {
    u8 lane, index;
};

inline const simt::LanePart* from_all_lanes(const simt::LanePart& own, int line) {
    return (const simt::LanePart*)collective(simt::Collective::gather, simt::ALL_LANES, (u64)&own, 0, line);
}

// Each lane names a row of eight halves. `sources` has, for each lane, where each of its own eight comes from.
inline void load_matrices(const Holder (*sources)[8], u64 address, int line, u64& d0, u64& d1, u64& d2, u64& d3) {
    simt::LanePart row;
    __builtin_memcpy(&row, checked(address, 16, false, line), 16);
    const simt::LanePart* rows = from_all_lanes(row, line);
    const Holder* own = sources[lane()];
    u32 halves[8];
    for (int i = 0; i < 8; ++i) halves[i] = ((const u16*)&rows[own[i].lane])[own[i].index];
    d0 = halves[0] | halves[1] << 16, d1 = halves[2] | halves[3] << 16;
    d2 = halves[4] | halves[5] << 16, d3 = halves[6] | halves[7] << 16;
}

struct Fragments {
    Holder a[16][16], b[8][16];  // by m and k, and by n and k
    struct {
        u8 m, n;
    } c[32][4];  // by lane and register
};

// The ISA leaves the sum's rounding open. This truncates, as GPUs have been measured to.
inline void multiply_add(const Fragments& layout, Exact (*decode)(u16), int line, u64& d0, u64& d1, u64& d2, u64& d3,
                         u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, u32 c0, u32 c1, u32 c2, u32 c3) {
    const u32 pairs[] = {a0, a1, a2, a3, b0, b1}, c[] = {c0, c1, c2, c3};
    simt::LanePart own;
    for (int i = 0; i < 12; ++i) own.values[i] = decode(pairs[i / 2] >> i % 2 * 16);
    const simt::LanePart* lanes = from_all_lanes(own, line);
    const auto* places = layout.c[lane()];
    u32 d[4];
    for (int i = 0; i < 4; ++i) {
        const Holder *a = layout.a[places[i].m], *b = layout.b[places[i].n];
        f64 sum = __builtin_bit_cast(f32, c[i]);
        for (int k = 0; k < 16; ++k) {
            sum += (f64)lanes[a[k].lane].values[a[k].index] * lanes[b[k].lane].values[8 + b[k].index];
        }
        const f32 nearest = canonical((f32)sum);
        const bool rounded_away = __builtin_isfinite(nearest) && __builtin_fabs(nearest) > __builtin_fabs(sum);
        d[i] = __builtin_bit_cast(u32, nearest) - rounded_away;
    }
    d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
}
