// What a compiled kernel and the runtime agree on. They are separate libraries and share no symbol.
#pragma once

namespace simt {

using Address = __UINTPTR_TYPE__;
using Bits = unsigned long long;

constexpr unsigned WARP_SIZE = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

enum class Collective : unsigned { sync_warp, shuffle, ballot, match, reduce_max, gather };

// What a lane brings to a tensor-core instruction.
union LanePart {
    unsigned words[12];
    float values[12];
};

// Sixteen bytes on their way to shared memory. With no source, they are zeros.
struct Copy {
    void* to;
    const void* from;
};
constexpr unsigned COPY_BYTES = 16, MOST_COPIES = 256;

struct Index {
    unsigned x, y, z;
};

// A `__shared__` array. The address of this record tells one array from another.
struct SharedDeclaration {
    const char* name;
    unsigned size, alignment;  // a size of 0 stands for the launch's dynamic shared memory
    int line;
    int offset = -1;  // in dynamic shared memory, if the array is a part of it
};

// A kernel as its library exports it. Arguments are packed back to back, with no padding.
struct Export {
    void (*run)(const char* arguments);
    const char* formats;  // a character of Python's `struct` for each parameter
    const unsigned* sizes;
};

struct Thread;

// The calls that a kernel makes into the runtime.
struct Services {
    void (*collective)(Thread*, Collective, unsigned mask, Bits value, unsigned source_lane, int line);
    void (*barrier)(Thread*, unsigned group, int line);  // among the block, or an aligned group of so many threads
    void* (*shared_array)(Thread*, const SharedDeclaration*);
    void (*access)(Thread*, const void* address, unsigned size, bool is_store, int line);
    void (*copy)(Thread*, const void* to, bool has_arrived, int line);  // an asynchronous one starts or ends
    void (*fail)(Thread*, const char* text, int line);  // ends the launch
};

struct Thread {
    const Services* services;
    Index thread_index, block_index, block_size, grid_size;
    unsigned pass;  // how many passes over a row it has begun
    unsigned open_passes;
    int caller;  // the kernel's line that called the running helper, or 0
    Bits result;    // of its last collective, which returns none so that it can end in a jump to the next fiber
    unsigned n_copies;
    Copy copies[MOST_COPIES];  // that it has started and not waited for
};

// Each fiber's stack lies in an aligned slot, right below its Thread. So a kernel finds threadIdx from its own stack
// pointer, and needs no thread-local storage, which is slow in a process that loads thousands of libraries.
constexpr Address SLOT_BYTES = 256 * 1024;
constexpr Address SLOT_HEADER_BYTES = 6144;
constexpr Address SLOT_STAGGER_BYTES = 1152;  // without it, the lanes of a warp compete for one cache set

inline Thread* thread_of_slot(Address inside) {
    const Address slot = inside / SLOT_BYTES;
    const Address stagger = slot % WARP_SIZE * SLOT_STAGGER_BYTES;
    return reinterpret_cast<Thread*>((slot + 1) * SLOT_BYTES - SLOT_HEADER_BYTES - stagger);
}

}  // namespace simt
