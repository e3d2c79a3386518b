// Runs blocks on one host thread, with a fiber for each CUDA thread that has to wait.
//
// A warp runs in rounds. In a round each ready lane runs until it waits or ends; then the collectives that all their
// lanes have reached are completed, which readies lanes for the next round. When every lane is at a barrier or has
// ended, the next warp takes its turn. A thread that ends hands its fiber straight to the next one that has not
// started, so a kernel that never waits never switches.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <vector>

#include "context.h"
#include "launch.h"
#include "sanitizer.h"

namespace simt {

// Address space that takes memory only where it is touched.
class Reservation {
  public:
    Reservation() = default;
    Reservation(const Reservation&) = delete;
    ~Reservation() { release(); }

    // Drops what it held. False if the system refuses.
    bool reserve(Address size) {
        release();
        void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED) return false;
#ifdef MADV_NOHUGEPAGE
        madvise(start, size, MADV_NOHUGEPAGE);
#endif
        start_ = reinterpret_cast<Address>(start);
        size_ = size;
        return true;
    }

    Address start() const { return start_; }
    Address size() const { return size_; }

  private:
    void release() {
        if (size_) munmap(reinterpret_cast<void*>(start_), size_);
        size_ = 0;
    }

    Address start_ = 0, size_ = 0;
};

inline Address round_up(Address value, Address multiple) { return (value + multiple - 1) / multiple * multiple; }

class Worker {
  public:
    // Must precede `run`. Both return false, with `fault` described, if the launch cannot go on.
    bool begin_launch(const Launch& launch, Sanitizer* sanitizer, Fault& fault) {
        launch_ = launch;
        sanitizer_ = sanitizer;
        fault_ = &fault;
        shared_arrays_.clear();
        static_bytes_ = 0;
        const Address needed = (launch.block + 1) * SLOT_BYTES;  // one spare, for alignment
        if (stacks_.size() < needed) drop_fibers();
        if ((stacks_.size() >= needed || stacks_.reserve(needed)) &&
            (shared_memory_.size() || shared_memory_.reserve(MOST_SHARED_ARRAYS * SHARED_SPACING))) {
            return true;
        }
        fault.describe(0, 0, "cannot reserve %llu MB of address space for a block's stacks and shared memory",
                       Bits{needed + MOST_SHARED_ARRAYS * SHARED_SPACING} >> 20);
        fault.out_of_memory = true;
        return false;
    }

    bool run(unsigned first_block, unsigned end_block) {
        block_ = first_block;
        end_block_ = end_block;
        failed_ = false;
        begin_block();
        switch_context(host_, fiber_for(next_thread())->context);
        if (failed_) drop_fibers();
        return !failed_;
    }

  private:
    static constexpr unsigned NO_THREAD = ~0u;
    static constexpr unsigned MOST_STATIC_BYTES = 48 * 1024;
    static constexpr unsigned MOST_SHARED_BYTES = 99 * 1024;  // what every GPU from sm_80 can give a block
    static constexpr Address MOST_SHARED_ARRAYS = 256;
    static constexpr Address SHARED_SPACING = 128 * 1024;  // so that an index past one array does not hit the next

    struct Fiber : Thread {
        Worker* worker;
        Fiber* next_idle;
        Context context;
    };
    static_assert(sizeof(Fiber) <= SLOT_HEADER_BYTES);

    // What a lane of the running warp waits for.
    struct Wait {
        Collective kind;
        unsigned mask, source_lane;
        int line, caller;
        Bits value;

        int cited() const { return caller ? caller : line; }
    };

    struct SharedArray {
        const SharedDeclaration* declaration;
        void* address;
    };

    // The calls that a kernel makes

    static void collective(Thread* thread, Collective kind, unsigned mask, Bits value, unsigned source_lane, int line) {
        Fiber* fiber = static_cast<Fiber*>(thread);
        Worker& worker = *fiber->worker;
        const unsigned lane = thread->thread_index.x % WARP_SIZE;
        worker.waits_[lane] = {kind, mask, source_lane, line, thread->caller, value};
        worker.waiting_ |= 1u << lane;
        worker.suspend(fiber);
    }

    static void barrier(Thread* thread, unsigned group, int line) {
        Fiber* fiber = static_cast<Fiber*>(thread);
        Worker& worker = *fiber->worker;
        worker.barrier_lines_[thread->thread_index.x] = line;
        worker.barrier_groups_[thread->thread_index.x / WARP_SIZE] = group;
        ++worker.at_barrier_;
        worker.suspend(fiber);
    }

    static void* shared_array(Thread* thread, const SharedDeclaration* declaration) {
        Worker& worker = *static_cast<Fiber*>(thread)->worker;
        for (const SharedArray& array : worker.shared_arrays_) {
            if (array.declaration == declaration) return array.address;
        }
        return worker.allocate_shared(thread->thread_index.x, *declaration);
    }

    static void access(Thread* thread, const void* pointer, unsigned size, bool is_store, int line) {
        Worker& worker = *static_cast<Fiber*>(thread)->worker;
        const Address address = reinterpret_cast<Address>(pointer);
        const bool is_local = address / SLOT_BYTES == reinterpret_cast<Address>(thread) / SLOT_BYTES;
        if (!worker.sanitizer_ || is_local) return;
        if (!worker.sanitizer_->check(*thread, address, size, is_store, line)) worker.stop(thread->thread_index.x);
    }

    static void copy(Thread* thread, const void* to, bool has_arrived, int line) {
        Worker& worker = *static_cast<Fiber*>(thread)->worker;
        if (!worker.sanitizer_) return;
        const Address address = reinterpret_cast<Address>(to);
        if (has_arrived) worker.sanitizer_->end_copy(address, line);
        else if (!worker.sanitizer_->begin_copy(*thread, address, line)) worker.stop(thread->thread_index.x);
    }

    static void fail(Thread* thread, const char* text, int line) {
        Worker& worker = *static_cast<Fiber*>(thread)->worker;
        worker.fault_->describe(line, 0, "%s", text);
        worker.stop(thread->thread_index.x);
    }

    static constexpr Services SERVICES = {collective, barrier, shared_array, access, copy, fail};

    void* allocate_shared(unsigned thread, const SharedDeclaration& declaration) {
        if (declaration.offset < 0) static_bytes_ += declaration.size;
        else check_part(thread, declaration);
        if (static_bytes_ > MOST_STATIC_BYTES || shared_arrays_.size() == MOST_SHARED_ARRAYS) {
            fault_->describe(declaration.line, 0,
                             "too much shared memory: with `%s` a block has %u bytes in %zu arrays. "
                             "The limits are %u bytes and %zu arrays.",
                             declaration.name, static_bytes_, shared_arrays_.size() + 1, MOST_STATIC_BYTES,
                             size_t{MOST_SHARED_ARRAYS});
            stop(thread);
        }
        if (static_bytes_ + launch_.shared > MOST_SHARED_BYTES) {
            fault_->describe(declaration.line, 0,
                             "too much shared memory: with `%s` a block has %u static and %u dynamic bytes. "
                             "Some GPUs have only %u in all.",
                             declaration.name, static_bytes_, launch_.shared, MOST_SHARED_BYTES);
            stop(thread);
        }
        const unsigned size = declaration.size ? declaration.size : launch_.shared;
        // Aligned as declared and no better, since the GPU promises no more.
        const Address address = shared_memory_.start() + shared_arrays_.size() * SHARED_SPACING + declaration.alignment;
        void* pointer = std::memset(reinterpret_cast<void*>(address), 0xff, size);  // NaN in every format
        if (sanitizer_) sanitizer_->add_shared(declaration.name, address, size);
        shared_arrays_.push_back({&declaration, pointer});
        return pointer;
    }

    // Parts lie apart here, so what would go wrong in the one block of a GPU is checked from their declarations.
    void check_part(unsigned thread, const SharedDeclaration& part) {
        const unsigned start = part.offset, end = start + part.size;
        bool fits = start % part.alignment == 0 && end <= launch_.shared;
        for (const SharedArray& array : shared_arrays_) {
            const SharedDeclaration& other = *array.declaration;
            fits &= other.offset < 0 || other.offset + other.size <= start || end <= unsigned(other.offset);
        }
        if (fits) return;
        fault_->describe(part.line, 0,
                         "misplaced array: `%s` has bytes %u to %u of dynamic shared memory. It must start at a "
                         "multiple of 16, overlap no other, and lie within the launch's %u bytes.",
                         part.name, start, end - 1, launch_.shared);
        stop(thread);
    }

    // Fibers

    static Fiber* running_fiber() {
        return static_cast<Fiber*>(thread_of_slot(reinterpret_cast<Address>(__builtin_frame_address(0))));
    }

    static void fiber_main() {
        Fiber* fiber = running_fiber();
        Worker& worker = *fiber->worker;
        for (;;) {
            worker.launch_.kernel->run(worker.launch_.arguments);
            worker.fibers_[fiber->thread_index.x] = nullptr;
            const unsigned next = worker.next_thread();
            if (next != NO_THREAD && !worker.fibers_[next]) {
                worker.assign(fiber, next);
                continue;
            }
            fiber->next_idle = worker.idle_;
            worker.idle_ = fiber;
            switch_context(fiber->context, next == NO_THREAD ? worker.host_ : worker.fibers_[next]->context);
        }
    }

    // Mostly the next lane of the round has a fiber already. That case makes no call, and so saves no register twice.
    void suspend(Fiber* fiber) {
        if (!ready_ || !fibers_[first_ready()]) return suspend_slowly(fiber);
        switch_context(fiber->context, fibers_[next_thread()]->context);
    }

    __attribute__((noinline)) void suspend_slowly(Fiber* fiber) {
        Fiber* next = fiber_for(next_thread());
        if (next != fiber) switch_context(fiber->context, next->context);
    }

    Fiber* fiber_for(unsigned thread) {
        if (!fibers_[thread]) {
            Fiber* fiber = idle_ ? idle_ : create_fiber();
            idle_ = fiber->next_idle;
            assign(fiber, thread);
        }
        return fibers_[thread];
    }

    void assign(Fiber* fiber, unsigned thread) {
        fibers_[thread] = fiber;
        fiber->thread_index.x = thread;
        fiber->block_index.x = block_;
        fiber->block_size.x = launch_.block;
        fiber->grid_size.x = launch_.grid;
        fiber->pass = fiber->open_passes = fiber->caller = fiber->n_copies = 0;
    }

    __attribute__((noinline)) Fiber* create_fiber() {
        const Address slot = round_up(stacks_.start(), SLOT_BYTES) + fiber_count_++ * SLOT_BYTES;
        const Thread unassigned = {&SERVICES, {}, {}, {0, 1, 1}, {0, 1, 1}, 0, 0};
        Fiber* fiber = new (thread_of_slot(slot)) Fiber{unassigned, this, nullptr, {}};
        prepare(fiber->context, reinterpret_cast<char*>(slot), reinterpret_cast<char*>(fiber), fiber_main);
        return fiber;
    }

    // Kernels hold nothing that needs destroying, so a fiber can be abandoned wherever it stands.
    void drop_fibers() {
        fiber_count_ = 0;
        idle_ = nullptr;
        std::fill(std::begin(fibers_), std::end(fibers_), nullptr);
    }

    // Ends the launch for the fault just described.
    [[noreturn]] __attribute__((cold)) void stop(unsigned thread) {
        fault_->block = block_;
        fault_->thread = thread;
        failed_ = true;
        switch_context(running_fiber()->context, host_);
        __builtin_unreachable();
    }

    // Scheduling

    unsigned first_ready() const { return warp_ * WARP_SIZE + __builtin_ctz(ready_); }

    unsigned next_thread() {
        if (!ready_ && !begin_round()) return NO_THREAD;
        const unsigned thread = first_ready();
        ready_ &= ready_ - 1;
        return thread;
    }

    void begin_block() {
        if (sanitizer_) sanitizer_->begin_block();
        waiting_ = at_barrier_ = 0;
        begin_phase(warps_of(0, launch_.block));
    }

    static unsigned count_warps(unsigned threads) { return (threads + WARP_SIZE - 1) / WARP_SIZE; }

    static unsigned warps_of(unsigned first, unsigned threads) {
        return ~0u >> (32 - count_warps(threads)) << first / WARP_SIZE;
    }

    // In a phase, these warps run from one barrier to the next.
    void begin_phase(unsigned warps) {
        if (sanitizer_) sanitizer_->begin_round();
        later_warps_ = warps;
        begin_warp();
    }

    void begin_warp() {
        warp_ = __builtin_ctz(later_warps_);
        later_warps_ &= later_warps_ - 1;
        barrier_groups_[warp_] = 0;
        const unsigned left = launch_.block - warp_ * WARP_SIZE;
        ready_ = left < WARP_SIZE ? (1u << left) - 1 : ALL_LANES;
    }

    // False when the last block has ended.
    __attribute__((noinline)) bool begin_round() {
        if (sanitizer_) sanitizer_->begin_round();
        if (waiting_) {
            complete_collectives();
        } else if (later_warps_) {
            begin_warp();
        } else if (at_barrier_) {
            begin_phase(open_barrier());
        } else if (++block_ < end_block_) {
            begin_block();
        }
        return ready_;
    }

    // Gives the warps that go on. The first group that waits does so alone, and so runs as far ahead as it can.
    unsigned open_barrier() {
        const unsigned* end = barrier_groups_ + count_warps(launch_.block);
        const unsigned* group = std::find_if<const unsigned*>(barrier_groups_, end, [](unsigned size) { return size; });
        const unsigned threads = group == end ? launch_.block : *group;
        const unsigned first = group == end ? 0 : (group - barrier_groups_) * WARP_SIZE / threads * threads;
        check_barrier(first, threads, group == end ? "__syncthreads()" : "sync_group()");
        if (sanitizer_) sanitizer_->ordering.sync_warps(first / WARP_SIZE, count_warps(threads));
        at_barrier_ -= threads;
        return warps_of(first, threads);
    }

    void check_barrier(unsigned first, unsigned threads, const char* name) {
        unsigned waiter = first;
        while (!fibers_[waiter]) ++waiter;
        const int line = barrier_lines_[waiter];
        const unsigned group = barrier_groups_[waiter / WARP_SIZE];
        for (unsigned thread = first; thread < first + threads; ++thread) {
            const bool waits = thread < launch_.block && fibers_[thread];
            if (waits && barrier_lines_[thread] == line && barrier_groups_[thread / WARP_SIZE] == group) continue;
            fault_->describe(line, waits ? barrier_lines_[thread] : 0,
                             "divergent %s: thread %u %s. Threads %u to %u must all reach it.", name, thread,
                             waits ? "waits at another barrier" : "has returned", first, first + threads - 1);
            stop(waiter);
        }
    }

    // Warp collectives

    static const char* name_of(Collective kind) {
        constexpr const char* names[] = {"__syncwarp()", "shuffle", "vote", "match", "warp reduction", "mma or ldmatrix"};
        return names[static_cast<unsigned>(kind)];
    }

    // The waiting lanes that are in the same collective as `wait`. Lanes may meet at different calls of __syncwarp.
    unsigned lanes_with(const Wait& wait) const {
        unsigned found = 0;
        for (unsigned lane = 0; lane < WARP_SIZE; ++lane) {
            const Wait& other = waits_[lane];
            const bool same_call =
                wait.kind == Collective::sync_warp || (other.line == wait.line && other.caller == wait.caller);
            found |= unsigned{other.kind == wait.kind && other.mask == wait.mask && same_call} << lane;
        }
        return found & waiting_;
    }

    void complete_collectives() {
        for (unsigned left = waiting_; left;) {
            const Wait& wait = waits_[__builtin_ctz(left)];
            const unsigned group = lanes_with(wait);
            if (group & ~wait.mask) stop_outside_mask(__builtin_ctz(group & ~wait.mask));
            if (group == wait.mask) {
                complete(wait.kind, group);
                ready_ |= group;
            }
            left &= ~group;
        }
        if (!ready_) stop_divergent(__builtin_ctz(waiting_));
        waiting_ &= ~ready_;
    }

    template <class Visit>
    static void for_lanes(unsigned mask, Visit visit) {
        for (; mask; mask &= mask - 1) visit(static_cast<unsigned>(__builtin_ctz(mask)));
    }

    void complete(Collective kind, unsigned mask) {
        Fiber* const* lanes = fibers_ + warp_ * WARP_SIZE;
        Bits common = 0;
        switch (kind) {
            case Collective::sync_warp:
                if (sanitizer_) sanitizer_->ordering.sync_warp(warp_, mask);
                return;
            case Collective::shuffle:
                return for_lanes(mask, [&](unsigned lane) {
                    const unsigned source = waits_[lane].source_lane;
                    if (source >= WARP_SIZE || !(mask >> source & 1)) stop_bad_source(lane);
                    lanes[lane]->result = waits_[source].value;
                });
            case Collective::match:
                return for_lanes(mask, [&](unsigned lane) {
                    Bits equal = 0;
                    for_lanes(mask, [&](unsigned other) {
                        equal |= Bits{waits_[other].value == waits_[lane].value} << other;
                    });
                    lanes[lane]->result = equal;
                });
            case Collective::gather:
                for_lanes(mask, [&](unsigned lane) { gathered_[lane] = *reinterpret_cast<LanePart*>(waits_[lane].value); });
                common = reinterpret_cast<Address>(gathered_);
                break;
            case Collective::ballot:
                for_lanes(mask, [&](unsigned lane) { common |= waits_[lane].value << lane; });
                break;
            case Collective::reduce_max:
                for_lanes(mask, [&](unsigned lane) { common = std::max(common, waits_[lane].value); });
                break;
        }
        for_lanes(mask, [&](unsigned lane) { lanes[lane]->result = common; });
    }

    [[noreturn]] void stop_divergent(unsigned lane) {
        const Wait& wait = waits_[lane];
        const unsigned absent = __builtin_ctz(wait.mask & ~lanes_with(wait)), thread = warp_ * WARP_SIZE + absent;
        const bool waits = waiting_ >> absent & 1;
        const int other_line = waits ? waits_[absent].cited() : fibers_[thread] ? barrier_lines_[thread] : 0;
        fault_->describe(wait.cited(), other_line,
                         "divergent %s: thread %u %s. Every lane in the mask %#010x must reach it.", name_of(wait.kind),
                         thread, other_line ? "waits at another call or with another mask" : "has returned", wait.mask);
        stop(warp_ * WARP_SIZE + lane);
    }

    [[noreturn]] void stop_outside_mask(unsigned lane) {
        const Wait& wait = waits_[lane];
        fault_->describe(wait.cited(), 0, "divergent %s: lane %u takes part, but is not in its own mask %#010x.",
                         name_of(wait.kind), lane, wait.mask);
        stop(warp_ * WARP_SIZE + lane);
    }

    [[noreturn]] void stop_bad_source(unsigned lane) {
        const Wait& wait = waits_[lane];
        fault_->describe(wait.cited(), 0, "divergent shuffle: it reads lane %u, which is not in the mask %#010x.",
                         wait.source_lane, wait.mask);
        stop(warp_ * WARP_SIZE + lane);
    }

    Launch launch_ = {};
    Sanitizer* sanitizer_ = nullptr;
    Fault* fault_ = nullptr;
    bool failed_ = false;

    unsigned block_ = 0, end_block_ = 0, warp_ = 0;
    unsigned ready_ = 0, waiting_ = 0;  // masks of lanes of the running warp
    unsigned at_barrier_ = 0;           // a number of threads
    Wait waits_[WARP_SIZE] = {};
    LanePart gathered_[WARP_SIZE] = {};
    unsigned later_warps_ = 0;          // a mask of those that have yet to run in this phase
    int barrier_lines_[MOST_THREADS] = {};
    unsigned barrier_groups_[MOST_THREADS / WARP_SIZE] = {};

    Context host_ = {};
    Reservation stacks_;
    unsigned fiber_count_ = 0;
    Fiber* idle_ = nullptr;
    Fiber* fibers_[MOST_THREADS] = {};  // null before a thread starts and after it ends

    Reservation shared_memory_;
    std::vector<SharedArray> shared_arrays_;
    unsigned static_bytes_ = 0;
};

}  // namespace simt
