// Keeps track of memory that will be needed soon, so that matrix products can fetch it into the
// cache while they compute.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/backend.h"

namespace deeppipe::cpu {

// The addresses that a loop prefetches, one for each turn. They need not be valid.
struct Walk {
  uintptr_t address = 0;
  uintptr_t step = 0;
};

class Lookahead {
 public:
  // Takes one of the equal parts of each range, in place of whatever has not been fetched yet.
  void Set(std::span<const MemoryRange> ranges, size_t part = 0, size_t parts = 1) {
    count_ = std::min(ranges.size(), ranges_.size());
    for (size_t i = 0; i < count_; ++i) {
      const size_t size = ranges[i].size() / parts;
      ranges_[count_ - 1 - i] = ranges[i].subspan(part * size, size);
    }
  }

  // Once all is fetched, the walk stays on a line that is in cache.
  Walk Take(int turns, int bytes_per_turn) {
    while (count_ > 0 && ranges_[count_ - 1].empty()) --count_;
    if (count_ == 0) return {reinterpret_cast<uintptr_t>(this), 0};
    MemoryRange& range = ranges_[count_ - 1];
    const Walk walk = {reinterpret_cast<uintptr_t>(range.data()),
                       static_cast<uintptr_t>(bytes_per_turn)};
    range = range.subspan(std::min(range.size(), walk.step * turns));
    return walk;
  }

 private:
  std::array<MemoryRange, 4> ranges_;  // The last is fetched first.
  size_t count_ = 0;
};

}  // namespace deeppipe::cpu
