// Counts the traffic to global memory, and the bank conflicts in shared memory.
// Blocks run one after another, and so do the lanes of a warp.
#pragma once

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "launch.h"
#include "shadow.h"

namespace simt {

class Profiler {
  public:
    explicit Profiler(Traffic& traffic) : traffic_(traffic) {}

    void count(const Thread& thread, Address address, unsigned size, bool is_store, int line) {
        traffic_.bytes_by_width[__builtin_ctz(size)] += size;
        std::vector<Address>& request = next_request(sites_, thread.thread_index.x, size, is_store, line);
        traffic_.requests += request.empty();
        for (Address sector = address / SECTOR_BYTES; sector * SECTOR_BYTES < address + size; ++sector) {
            count_sector(thread, sector, is_store);
            if (std::find(request.rbegin(), request.rend(), sector) != request.rend()) continue;
            request.push_back(sector);
            ++traffic_.request_sectors;
        }
    }

    // A request is served in phases, of as many lanes as ask for 128 bytes. A phase takes a turn for each word of its
    // busiest bank. A lane's words lie in consecutive banks from an aligned one, so its first stands for all.
    void count_shared(const Thread& thread, Address address, unsigned size, bool is_store, int line) {
        const unsigned width = std::clamp(size, BANK_BYTES, WIDEST_ACCESS), index = thread.thread_index.x;
        const unsigned phase = index / (BANKS * BANK_BYTES / width);
        std::vector<Address>& words = next_request(shared_sites_, index, size, is_store, line, phase);
        const Address word = address / BANK_BYTES;
        if (std::find(words.begin(), words.end(), word) != words.end()) return;
        unsigned turns[BANKS] = {}, most = 1;
        for (const Address other : words) most = std::max(most, ++turns[other % BANKS]);
        if (turns[word % BANKS] == most) traffic_.bank_conflicts += std::max(size / WIDEST_ACCESS, 1u);
        words.push_back(word);
    }

    // The lanes that run from here to their next wait are the ones that the GPU would issue together.
    void begin_round() {
        sites_.clear();
        shared_sites_.clear();
    }

    void begin_block() { late_reads_.clear(); }

  private:
    static constexpr unsigned SECTOR_BYTES = 32;
    static constexpr unsigned BANKS = 32, BANK_BYTES = 4;
    static constexpr unsigned WIDEST_ACCESS = 16;  // a wider vector takes several instructions
    static constexpr unsigned EARLY_PASSES = 64;

    struct Sector {
        Bits early_passes;  // a bit for each pass that has read it
        unsigned reads;     // how many times it is counted in bytes_read
        unsigned block;
        bool touched, between_blocks, written;
    };

    // The n-th access that each lane makes from one site, in one round, belongs to one request.
    struct Site {
        int line;
        unsigned size;
        bool is_store;
        unsigned phase;
        unsigned thread, accesses;  // of the lane that is running
        std::vector<std::vector<Address>> requests;
    };

    static std::vector<Address>& next_request(std::vector<Site>& sites, unsigned thread, unsigned size, bool is_store,
                                              int line, unsigned phase = 0) {
        const auto site = std::find_if(sites.begin(), sites.end(), [&](const Site& known) {
            return known.line == line && known.size == size && known.is_store == is_store && known.phase == phase;
        });
        Site& found = site != sites.end() ? *site : sites.emplace_back(Site{line, size, is_store, phase, thread, 0, {}});
        if (found.thread != thread) {
            found.thread = thread;
            found.accesses = 0;
        }
        if (found.accesses == found.requests.size()) found.requests.emplace_back();
        return found.requests[found.accesses++];
    }

    void count_sector(const Thread& thread, Address number, bool is_store) {
        Sector& sector = *sectors_.at(number * SECTOR_BYTES, SECTOR_BYTES).first;
        sector.between_blocks |= sector.touched && sector.block != thread.block_index.x;
        sector.touched = true;
        sector.block = thread.block_index.x;
        if (is_store && !sector.written) {
            sector.written = true;
            traffic_.bytes_written += SECTOR_BYTES;
        }
        unsigned reads = sector.reads + (!is_store && is_first_read_in_pass(sector, number, thread.pass));
        if (sector.between_blocks) reads = std::min(reads, 1u);  // this takes back the first block's later passes
        traffic_.bytes_read += (Bits{reads} - sector.reads) * SECTOR_BYTES;
        sector.reads = reads;
    }

    // Warps do not go through their passes in step, so remembering the latest pass would not do.
    bool is_first_read_in_pass(Sector& sector, Address number, unsigned pass) {
        if (pass >= EARLY_PASSES) return late_reads_.emplace(number, pass).second;
        const bool seen = sector.early_passes >> pass & 1;
        sector.early_passes |= 1ull << pass;
        return !seen;
    }

    Traffic& traffic_;
    Shadow<Sector> sectors_;
    std::set<std::pair<Address, unsigned>> late_reads_;
    std::vector<Site> sites_, shared_sites_;
};

}  // namespace simt
