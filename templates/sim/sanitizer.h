// Checks each load and store before it happens. Blocks run one after another.
//
// Races are found from the order that barriers impose, not from the order in which fibers happen to run: each byte
// remembers its last store and its loads since, and an access must be ordered after those that it conflicts with.
//
// One kind of race can be harmless. In a kernel that runs in place, a thread past the end of the data loads the last
// element, which its owner overwrites, and then discards it. Such a race is put on trial: the launch is undone and run
// again with those loads poisoned, and the race is reported only if that changes what the kernel stores.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "journal.h"
#include "launch.h"
#include "profiler.h"
#include "shadow.h"

namespace simt {

struct Access {
    unsigned block, time, thread;
    int line;  // 0: there was no such access

    explicit operator bool() const { return line != 0; }
};

// Which accesses of the running block happen before which. Time ticks at each barrier and each __syncwarp.
class Ordering {
  public:
    unsigned now() const { return now_; }

    void begin_block() {
        now_ = 0;
        for (auto& row : warps_synced_) std::fill_n(row, MOST_WARPS, 0);
        lanes_synced_.clear();
    }

    void sync_warps(unsigned first, unsigned count) {
        ++now_;
        for (unsigned warp = first; warp < first + count; ++warp) std::fill_n(warps_synced_[warp] + first, count, now_);
    }

    void sync_warp(unsigned warp, unsigned mask) {
        if (mask == ALL_LANES) return sync_warps(warp, 1);
        ++now_;
        if (lanes_synced_.size() < (warp + 1) * WARP_SIZE) lanes_synced_.resize((warp + 1) * WARP_SIZE);
        Clock* lanes = &lanes_synced_[warp * WARP_SIZE];
        Clock merged = {};
        for (unsigned lane = 0; lane < WARP_SIZE; ++lane) {
            if (!(mask >> lane & 1)) continue;
            for (unsigned other = 0; other < WARP_SIZE; ++other) {
                merged.of[other] = mask >> other & 1 ? now_ : std::max(merged.of[other], lanes[lane].of[other]);
            }
        }
        for (unsigned lane = 0; lane < WARP_SIZE; ++lane) {
            if (mask >> lane & 1) lanes[lane] = merged;
        }
    }

    enum Gap { none, lanes, warps, blocks };

    // What separates `earlier` from `later`, if nothing orders them.
    Gap gap(const Access& earlier, const Access& later) const {
        if (!earlier) return none;
        if (earlier.block != later.block) return blocks;
        if (earlier.thread == later.thread) return none;
        if (earlier.time < warps_synced_[earlier.thread / WARP_SIZE][later.thread / WARP_SIZE]) return none;
        if (earlier.thread / WARP_SIZE != later.thread / WARP_SIZE) return warps;
        if (later.thread >= lanes_synced_.size()) return lanes;
        return earlier.time < lanes_synced_[later.thread].of[earlier.thread % WARP_SIZE] ? none : lanes;
    }

  private:
    struct Clock {
        unsigned of[WARP_SIZE];
    };

    static constexpr unsigned MOST_WARPS = MOST_THREADS / WARP_SIZE;

    unsigned now_ = 0;
    unsigned warps_synced_[MOST_WARPS][MOST_WARPS] = {};  // when each pair last met at a barrier
    std::vector<Clock> lanes_synced_;  // by thread, and only once a __syncwarp has named part of a warp
};

class Sanitizer {
  public:
    // `first_run` is given for a trial.
    Sanitizer(const Buffer* buffers, unsigned count, Profiler* profiler, Fault& fault, Sanitizer* first_run = nullptr)
        : profiler_(profiler), fault_(fault), first_run_(first_run) {
        for (unsigned i = 0; i < count; ++i) regions_.push_back({buffers[i], false});
    }

    Ordering ordering;
    Journal stores, poisoned;  // to global memory
    bool needs_trial = false;
    Fault first_race;  // of those that need one

    void add_shared(const char* name, Address address, unsigned size) {
        regions_.push_back({{name, address, size, true, false}, true});
    }

    void begin_block() {
        ordering.begin_block();
        if (profiler_) profiler_->begin_block();
    }

    void begin_round() {
        if (profiler_) profiler_->begin_round();
    }

    // False, with the fault described, if the access must not happen.
    bool check(const Thread& thread, Address address, unsigned size, bool is_store, int line) {
        poisoned.undo();  // the previous load has happened by now
        const Attempt attempt = {{thread.block_index.x, ordering.now(), thread.thread_index.x, line},
                                 address, size, is_store};
        // Buffers may overlap. Bytes are writable if any buffer says so, and hold a value if any buffer says so.
        const Region *output = nullptr, *input = nullptr;
        bool can_change = false;
        for (const Region& region : regions_) {
            if (address >= region.end() || address + size <= region.address) continue;
            can_change |= region.can_change();
            if (address < region.address || address + size > region.end()) continue;
            if (!output && region.can_change()) output = &region;
            if (!input && !region.must_write && !region.is_shared) input = &region;
        }
        if (!input && !output) return out_of_bounds(attempt);
        const Region& region = (is_store && output) || !input ? *output : *input;
        if (address & (size - 1)) {
            return refuse(attempt, region, "misaligned", 0, "The address must be a multiple of the access's size.");
        }
        if (is_store && !output) return refuse(attempt, region, "forbidden", 0, "The buffer is not writable.");
        if (can_change && !check_history(attempt, region, input != nullptr)) return false;
        if (region.is_shared && profiler_) profiler_->count_shared(thread, address, size, is_store, line);
        if (region.is_shared) return true;
        if (profiler_) profiler_->count(thread, address, size, is_store, line);
        if (is_store) stores.note(address, size);
        if (!is_store && first_run_ && can_change) poison_contested(attempt);
        return true;
    }

    // An asynchronous copy may store at any time from its start until its thread waits for it.
    bool begin_copy(const Thread& thread, Address address, int line) {
        if (!check(thread, address, COPY_BYTES, true, line)) return false;
        for (History& history : shadow_.at(address, COPY_BYTES)) history.in_flight = true;
        return true;
    }

    void end_copy(Address address, int line) {
        for (History& history : shadow_.at(address, COPY_BYTES)) {
            history.in_flight = false;
            history.store.time = ordering.now();
            history.store.line = line;
        }
    }

    // False, with the fault described, if the launch left part of an output unwritten.
    bool check_outputs() {
        for (const Region& region : regions_) {
            if (!region.must_write) continue;
            const auto is_written = [](const History& history) { return bool(history.store); };
            const Address hole = shadow_.first_failing(region.address, region.end(), is_written);
            if (hole == region.end()) continue;
            return fault_.describe(0, 0, "unwritten output: no thread stored byte %llu of `%s` (%llu bytes).",
                                   Bits{hole - region.address}, region.name, region.size);
        }
        return true;
    }

  private:
    struct Region : Buffer {
        bool is_shared;

        Address end() const { return address + size; }
        bool can_change() const { return writable || must_write; }
    };

    struct Attempt : Access {
        Address address;
        unsigned size;
        bool is_store;
    };

    // Two loads stand for all: the latest, and the one that is hardest to order together with it. A store that is
    // ordered after both is ordered after the rest, unless a __syncwarp named only some of the lanes that loaded.
    struct History {
        Access store, load, distant_load;
        bool contested;  // a load of the input raced with the store
        bool in_flight;  // the store is a copy that its thread has not waited for
    };

    bool check_history(const Attempt& attempt, const Region& region, bool holds_input) {
        for (History& history : shadow_.at(attempt.address, attempt.size)) {
            if (region.is_shared && history.store.block != attempt.block) history = {};
            if (history.in_flight) return premature(attempt, region, history.store);
            if (ordering.gap(history.store, attempt)) {
                race(attempt, region, history.store, "store");
                if (attempt.is_store || !holds_input) return false;
                contest(history, attempt);
            }
            const Ordering::Gap gap = ordering.gap(history.load, attempt);
            const Ordering::Gap distant_gap = ordering.gap(history.distant_load, attempt);
            if (attempt.is_store) {
                if (gap || distant_gap) {
                    race(attempt, region, gap > distant_gap ? history.load : history.distant_load, "load");
                    if (history.store || !holds_input) return false;
                    contest(history, attempt);
                }
                history = {attempt, {}, {}, history.contested, false};
            } else {
                if (!history.store && !holds_input) {
                    return refuse(attempt, region, "uninitialized", 0,
                                  "No store to these bytes comes before it: a store or a barrier is missing.");
                }
                if (gap > distant_gap) history.distant_load = history.load;
                history.load = attempt;
            }
        }
        return true;
    }

    void contest(History& history, const Access& access) {
        history.contested = true;
        if (needs_trial) return;
        needs_trial = true;
        first_race = fault_;
        first_race.block = access.block;
        first_race.thread = access.thread;
    }

    // Only the thread that overwrites a contested byte sees its value.
    void poison_contested(const Attempt& load) {
        const auto cells = first_run_->shadow_.at(load.address, load.size);
        const unsigned width = load.size / (cells.last - cells.first);
        for (const History& history : cells) {
            const bool own = history.store.block == load.block && history.store.thread == load.thread;
            if (!history.contested || own) continue;
            const Address address = load.address + (&history - cells.first) * width;
            poisoned.note(address, width);
            std::memset(reinterpret_cast<void*>(address), 0xff, width);  // NaN, or -1
        }
    }

    __attribute__((cold)) bool race(const Attempt& attempt, const Region& region, Access other, const char* kind) {
        const Ordering::Gap gap = ordering.gap(other, attempt);
        const char* remedy = gap == Ordering::lanes   ? "no __syncwarp() lies between them"
                             : gap == Ordering::warps ? "no __syncthreads() lies between them"
                                                      : "nothing can order two blocks";
        char detail[160];
        std::snprintf(detail, sizeof detail, "It races with a %s by block %u, thread %u: %s.", kind, other.block,
                      other.thread, remedy);
        return refuse(attempt, region, "racing", other.line, detail);
    }

    __attribute__((cold)) bool premature(const Attempt& attempt, const Region& region, Access copy) {
        char detail[160];
        std::snprintf(detail, sizeof detail,
                      "A copy by thread %u is in flight: a wait_for_copies(), or a barrier after it, is missing.",
                      copy.thread);
        return refuse(attempt, region, "premature", copy.line, detail);
    }

    __attribute__((cold)) bool out_of_bounds(const Attempt& attempt) {
        const Region* nearest = nullptr;
        Address least = 0;
        for (const Region& region : regions_) {
            const Address distance = attempt.address < region.address
                                         ? region.address - attempt.address
                                         : attempt.address - std::min(attempt.address, region.end());
            if (nearest && distance >= least) continue;
            nearest = &region;
            least = distance;
        }
        if (nearest) return refuse(attempt, *nearest, "out-of-bounds", 0, "No buffer holds it; this is the nearest.");
        return fault_.describe(attempt.line, 0, "out-of-bounds access: the launch was given no buffers.");
    }

    __attribute__((cold)) bool refuse(const Attempt& attempt, const Region& region, const char* problem, int other_line,
                                      const char* detail) {
        return fault_.describe(attempt.line, other_line, "%s %u-byte %s at byte %lld of %s`%s` (%llu bytes). %s",
                               problem, attempt.size, attempt.is_store ? "store" : "load",
                               static_cast<long long>(attempt.address - region.address),
                               region.is_shared ? "shared " : "", region.name, region.size, detail);
    }

    Profiler* profiler_;
    Fault& fault_;
    Sanitizer* first_run_;
    std::vector<Region> regions_;
    Shadow<History> shadow_;
};

}  // namespace simt
