// Memory, barriers and warp instructions. The simulator's runtime schedules the threads and checks their accesses.
#pragma once

#include "abi.h"
#include "arithmetic.h"

inline simt::Thread* self() { return simt::thread_of_slot((simt::Address)__builtin_frame_address(0)); }
inline u32 lane() { return self()->thread_index.x % 32; }
inline void fail(const char* text, int line) { self()->services->fail(self(), text, line); }

// Global, constant, local, parameter and generic addresses are the host's. A shared address has 32 bits, and counts
// from the start of a window that holds all of the block's arrays.

constexpr simt::SharedDeclaration DYNAMIC_SHARED = {"dynamic shared memory", 0, 16, 0};

inline u64 shared_array(const simt::SharedDeclaration& array) {
    return (u64)self()->services->shared_array(self(), &array);
}

inline u64 shared_window() { return shared_array(DYNAMIC_SHARED) / 4096 * 4096 - (1 << 30); }

// The module's .global and .const variables, which the sanitizer is not told about.
extern u8 statics[];
extern const u64 STATIC_BYTES;

inline void* checked(u64 address, u32 size, bool is_store, int line) {
    simt::Thread* thread = self();
    if (address - (u64)statics >= STATIC_BYTES) thread->services->access(thread, (void*)address, size, is_store, line);
    return (void*)address;
}

// Warps

inline u64 collective(simt::Collective kind, u32 mask, u64 value, u32 source, int line) {
    simt::Thread* thread = self();
    thread->services->collective(thread, kind, mask, value, source, line);
    return thread->result;
}

enum ShuffleMode { up, down, bfly, idx };

// -1 if the lane is out of range. `c` packs a segment mask above a clamp.
inline int source_lane(ShuffleMode mode, u32 b, u32 c) {
    const int own = lane(), offset = b & 31, segment = c >> 8 & 31;
    const int first = own & segment, limit = first | (c & 31 & ~segment);
    if (mode == up) return own - offset >= limit ? own - offset : -1;
    const int source = mode == down ? own + offset : mode == bfly ? own ^ offset : first | (offset & ~segment);
    return source <= limit ? source : -1;
}

inline u32 shuffle(u32 value, int source, u32 mask, int line) {
    return collective(simt::Collective::shuffle, mask, value, source < 0 ? lane() : source, line);
}

inline u32 ballot(bool vote, u32 mask, int line) { return collective(simt::Collective::ballot, mask, vote, 0, line); }
inline u32 match(u64 value, u32 mask, int line) { return collective(simt::Collective::match, mask, value, 0, line); }
inline void sync_warp(u32 mask, int line) { collective(simt::Collective::sync_warp, mask, 0, 0, line); }

template <class T>
inline T reduce(T value, u32 mask, int line, T (*step)(T, T)) {
    T total = shuffle(value, __builtin_ctz(mask), mask, line);
    for (u32 rest = mask & (mask - 1); rest; rest &= rest - 1) {
        total = step(total, shuffle(value, __builtin_ctz(rest), mask, line));
    }
    return total;
}

// Barriers

constexpr u32 BARRIERS = 16;

inline void sync_block(u32 barrier, int line) {
    if (barrier != 0) fail("the executor supports only barrier 0 for the whole block.", line);
    self()->services->barrier(self(), 0, line);
}

inline bool any_in_block(u32 barrier, bool vote, int line) {
    static constexpr simt::SharedDeclaration VOTES = {"votes", sizeof(u32), alignof(u32), 0};
    volatile u32& votes = *(u32*)shared_array(VOTES);
    const u32 before = votes;
    sync_block(barrier, line);
    votes = votes + vote;
    sync_block(barrier, line);
    return votes != before;
}

// The hardware joins any `count` threads that name a barrier, and the runtime joins an aligned group. The two agree
// as long as each barrier belongs to one group and each group to one barrier, so anything else is reported.
inline void sync_some(u32 barrier, u32 count, int line) {
    static constexpr simt::SharedDeclaration OWNERS = {"owners of barriers", BARRIERS * sizeof(u32), alignof(u32), 0};
    constexpr u32 NOBODY = ~0u;  // what shared memory holds at first
    if (barrier >= BARRIERS) fail("bar.sync names a barrier above 15.", line);
    if (count == 0 || count % 32) fail("the thread count of bar.sync is not a multiple of 32.", line);
    if (barrier == 0 && count != self()->block_size.x) fail("a group uses barrier 0, which is the block's.", line);
    u32* const owners = (u32*)shared_array(OWNERS);
    const u32 group = self()->thread_index.x / count << 16 | count;
    if (owners[barrier] == NOBODY) owners[barrier] = group;
    if (owners[barrier] != group) fail("two groups of threads name the same barrier.", line);
    for (u32 other = 0; other < BARRIERS; ++other) {
        if (other != barrier && owners[other] == group) fail("one group of threads names two barriers.", line);
    }
    self()->services->barrier(self(), count, line);
}
