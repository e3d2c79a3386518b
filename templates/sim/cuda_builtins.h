// CUDA's qualifiers, thread indices, shared memory, barriers and warp collectives.
#pragma once

#include "abi.h"

#define __global__ __attribute__((noinline))  // or its export would compile a second copy
#define __device__
#define __host__
#define __forceinline__ inline
#define __restrict__  // other threads do write through such pointers while this one waits at a barrier
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (::simt::self()->thread_index)
#define blockIdx (::simt::self()->block_index)
#define blockDim (::simt::self()->block_size)
#define gridDim (::simt::self()->grid_size)

// The loader turns `__shared__ float sums[8];` into `struct Layout { float sums[8]; }; SIMT_SHARED(Layout, sums);`.
// The last statement makes a declaration outside any function a compile error.
#define SIMT_SHARED(Layout, name)                                                  \
    static const ::simt::SharedDeclaration Layout##_##name = {                     \
        #name, sizeof(Layout::name), alignof(Layout), __LINE__};                   \
    auto& name = *(decltype(Layout::name)*)::simt::shared_array(&Layout##_##name); \
    (void)name

// An array in dynamic shared memory gets memory of its own, so that the sanitizer sees an index past its end.
#define SIMT_PART(T, name, offset, count)                                                                       \
    static const ::simt::SharedDeclaration simt_part_##name = {#name, count * sizeof(T), 16, __LINE__, offset}; \
    T* const name = (T*)::simt::shared_array(&simt_part_##name);

namespace simt {

inline const Thread* self() { return thread_of_slot(reinterpret_cast<Address>(__builtin_frame_address(0))); }

inline Thread* mutable_self() { return const_cast<Thread*>(self()); }

inline unsigned lane() { return self()->thread_index.x % WARP_SIZE; }

inline void* shared_array(const SharedDeclaration* declaration) {
    return self()->services->shared_array(mutable_self(), declaration);
}

inline Bits collective(Collective kind, unsigned mask, Bits value, unsigned source_lane, int line) {
    self()->services->collective(mutable_self(), kind, mask, value, source_lane, line);
    return self()->result;
}

template <class T>
inline Bits to_bits(T value) {
    static_assert(sizeof(T) <= sizeof(Bits), "a warp exchanges at most 8 bytes per lane");
    Bits bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    return bits;
}

template <class T>
inline T from_bits(Bits bits) {
    T value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace simt

inline void __syncthreads(int line = __builtin_LINE()) {
    simt::self()->services->barrier(simt::mutable_self(), 0, line);
}

// The count of votes only grows, so no thread has to clear it.
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
    static constexpr simt::SharedDeclaration VOTES = {"votes", sizeof(unsigned), alignof(unsigned), 0};
    volatile unsigned& votes = *(unsigned*)simt::shared_array(&VOTES);
    const unsigned before = votes;
    __syncthreads(line);
    votes = votes + (predicate != 0);
    __syncthreads(line);
    return votes != before;
}

inline void __syncwarp(unsigned mask = simt::ALL_LANES, int line = __builtin_LINE()) {
    if (mask != 1u << simt::lane()) simt::collective(simt::Collective::sync_warp, mask, 0, 0, line);
}

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
    const unsigned from = (simt::lane() & -width) | (source & (width - 1));
    return simt::from_bits<T>(simt::collective(simt::Collective::shuffle, mask, simt::to_bits(value), from, line));
}

// A lane may read from an earlier group of `width` lanes. Asking for a later group gives it its own value.
template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32, int line = __builtin_LINE()) {
    const unsigned lane = simt::lane(), partner = lane ^ (flipped & 31);
    const unsigned from = partner > (lane | (width - 1)) ? lane : partner;
    return simt::from_bits<T>(simt::collective(simt::Collective::shuffle, mask, simt::to_bits(value), from, line));
}

inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return simt::collective(simt::Collective::ballot, mask, predicate != 0, 0, line);
}

inline int __any_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return __ballot_sync(mask, predicate, line) != 0;
}

inline int __all_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return __ballot_sync(mask, predicate, line) == mask;
}

template <class T>
inline unsigned __match_any_sync(unsigned mask, T value, int line = __builtin_LINE()) {
    return simt::collective(simt::Collective::match, mask, simt::to_bits(value), 0, line);
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value, int line = __builtin_LINE()) {
    return simt::collective(simt::Collective::reduce_max, mask, value, 0, line);
}

// Flipping the sign bit maps signed order onto unsigned order.
inline int __reduce_max_sync(unsigned mask, int value, int line = __builtin_LINE()) {
    return __reduce_max_sync(mask, value ^ 0x80000000u, line) ^ 0x80000000u;
}
