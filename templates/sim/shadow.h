// Records about memory, kept only for the parts that a launch touches.
#pragma once

#include <unordered_map>
#include <vector>

#include "abi.h"

namespace simt {

// A Cell for every few bytes. Each page starts with cells as wide as the first access to it and splits them when a
// narrower access comes, so 128-bit accesses cost a sixteenth of what a cell per byte would, and lose nothing.
template <class Cell>
class Shadow {
  public:
    static constexpr Address PAGE_BYTES = 1024;

    struct Cells {
        Cell *first, *last;
        Cell* begin() const { return first; }
        Cell* end() const { return last; }
    };

    // The cells that cover exactly these bytes. `size` is a power of two that divides `address` and PAGE_BYTES.
    Cells at(Address address, unsigned size) {
        Page& page = page_of(address);
        const int shift = __builtin_ctz(size);
        if (shift < page.shift) page.split(shift);
        Cell* first = &page.cells[address % PAGE_BYTES >> page.shift];
        return {first, first + (size >> page.shift)};
    }

    // The first address from `start` whose cell fails `test`, or `end` if there is none before it.
    template <class Test>
    Address first_failing(Address start, Address end, Test test) {
        while (start < end) {
            const Page& page = page_of(start);
            if (!test(page.cells[start % PAGE_BYTES >> page.shift])) return start;
            start = ((start >> page.shift) + 1) << page.shift;
        }
        return end;
    }

  private:
    struct Page {
        int shift = __builtin_ctz(PAGE_BYTES);  // a cell covers 2^shift bytes
        std::vector<Cell> cells = std::vector<Cell>(1);

        __attribute__((noinline)) void split(int narrower) {
            std::vector<Cell> finer(PAGE_BYTES >> narrower);
            for (Address i = 0; i < finer.size(); ++i) finer[i] = cells[i >> (shift - narrower)];
            cells.swap(finer);
            shift = narrower;
        }
    };

    struct Recent {
        Address number;
        Page* page;
    };

    Page& page_of(Address address) {
        const Address number = address / PAGE_BYTES;
        Recent& recent = recent_[number % RECENT_PAGES];
        if (!recent.page || recent.number != number) recent = {number, &pages_[number]};
        return *recent.page;
    }

    static constexpr Address RECENT_PAGES = 256;
    std::unordered_map<Address, Page> pages_;
    Recent recent_[RECENT_PAGES] = {};
};

}  // namespace simt
