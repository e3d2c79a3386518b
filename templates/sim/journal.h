// A record of the memory that is about to be overwritten, so that the writes can be undone.
#pragma once

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "abi.h"

namespace simt {

class Journal {
  public:
    void note(Address address, unsigned size) {
        places_.emplace_back(reinterpret_cast<char*>(address), size);
        old_bytes_.append(places_.back().first, size);
    }

    // What the noted places hold now.
    std::string contents() const {
        std::string bytes;
        for (const auto& [place, size] : places_) bytes.append(place, size);
        return bytes;
    }

    void undo() {
        for (; !places_.empty(); places_.pop_back()) {
            const auto [place, size] = places_.back();
            std::memcpy(place, old_bytes_.data() + old_bytes_.size() - size, size);
            old_bytes_.resize(old_bytes_.size() - size);
        }
    }

  private:
    std::vector<std::pair<char*, unsigned>> places_;
    std::string old_bytes_;
};

}  // namespace simt
