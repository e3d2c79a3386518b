// Host twins of cp.async, ldmatrix and mma.sync.
#pragma once

#include "twins.h"

struct bf16;
struct f16;

namespace simt {

// Every lane's part, by lane. It stays valid until this lane next waits.
inline const LanePart* gather(const LanePart& own, int line) {
    return from_bits<const LanePart*>(collective(Collective::gather, ALL_LANES, to_bits(&own), 0, line));
}

// The products are exact. The hardware truncates their sum, where this rounds it to nearest.
inline void mma(float* upper, float* lower, const unsigned* a, const unsigned* b, bool is_f16, int line) {
    const unsigned pairs[6] = {a[0], a[2], a[1], a[3], b[0], b[1]}, own = lane();
    LanePart part;
    for (unsigned i = 0; i < 12; ++i) {
        const unsigned short half = pairs[i / 2] >> 16 * (i % 2);
        part.values[i] = is_f16 ? unpack_f16(half) : __uint_as_float(unsigned{half} << 16);
    }
    const LanePart* lanes = gather(part, line);
    double sums[4] = {upper[0], upper[1], lower[0], lower[1]};
    for (unsigned i = 0; i < 4; ++i) {  // four neighbouring lanes hold two rows of a, and a column of b
        const float* rows = lanes[own / 4 * 4 + i].values;
        const float *even = lanes[own % 4 * 8 + i].values + 8, *odd = lanes[own % 4 * 8 + 4 + i].values + 8;
        for (unsigned k = 0; k < 4; ++k) {
            const double top = rows[k], bottom = rows[4 + k];
            sums[0] += top * even[k], sums[1] += top * odd[k], sums[2] += bottom * even[k], sums[3] += bottom * odd[k];
        }
    }
    upper[0] = sums[0], upper[1] = sums[1], lower[0] = sums[2], lower[1] = sums[3];
}

}  // namespace simt

// The bytes arrive only when the thread waits for them. Until then the target holds NaNs.
template <class T>
inline void copy_async(T* to, const T* from, bool present, int line = __builtin_LINE()) {
    simt::Thread* thread = simt::mutable_self();
    if (thread->n_copies == simt::MOST_COPIES) thread->services->fail(thread, "too many copies are in flight", line);
    if (present) simt::announce(from, 16, false, line);
    simt::announce_copy(to, false, line);
    __builtin_memset(to, 0xff, 16);
    thread->copies[thread->n_copies++] = {to, present ? from : nullptr};
}

inline void wait_for_copies(int line = __builtin_LINE()) {
    simt::Thread* thread = simt::mutable_self();
    for (unsigned i = 0; i < thread->n_copies; ++i) {
        const simt::Copy& copy = thread->copies[i];
        simt::announce_copy(copy.to, true, line);
        if (copy.from) __builtin_memcpy(copy.to, copy.from, 16);
        else __builtin_memset(copy.to, 0, 16);
    }
    thread->n_copies = 0;
}

template <bool TRANSPOSED, class T>
inline void load_matrices(unsigned* to, const T* row, int line = __builtin_LINE()) {
    simt::LanePart part;
    simt::announce(row, 16, false, line);
    __builtin_memcpy(part.words, row, 16);
    const simt::LanePart* rows = simt::gather(part, line);
    const unsigned lane = simt::lane(), first = lane % 4 * 2, shift = lane / 4 % 2 * 16;
    for (unsigned matrix = 0; matrix < 4; ++matrix, rows += 8) {
        const unsigned low = rows[first].words[lane / 8] >> shift, high = rows[first + 1].words[lane / 8] >> shift;
        to[matrix] = TRANSPOSED ? (low & 0xffff) | high << 16 : rows[lane / 4].words[lane % 4];
    }
}

inline void mma(float* upper, float* lower, const unsigned* a, const unsigned* b, const bf16&, int line = __builtin_LINE()) {
    simt::mma(upper, lower, a, b, false, line);
}

inline void mma(float* upper, float* lower, const unsigned* a, const unsigned* b, const f16&, int line = __builtin_LINE()) {
    simt::mma(upper, lower, a, b, true, line);
}
