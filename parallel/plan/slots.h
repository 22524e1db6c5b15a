// Assigns buffers to slots of memory, so that buffers that are never needed at the same time can
// share a slot.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deeppipe {

// A buffer that lives from one position in a rank's list to another, both included.
struct Lifetime {
  int first = 0;
  int last = 0;
  int owner = 0;  // Its stage. All of an owner's buffers have one size.
  int64_t bytes = 0;
};

struct Packing {
  std::vector<int> slots;  // By lifetime.
  std::vector<int64_t> slot_bytes;

  int64_t total_bytes() const;
};

// The lifetimes must be sorted by `first`. Owners share slots where that saves memory, but each
// returns to the slots that it knows, because a GPU records a graph for each pair of them.
Packing PackSlots(std::span<const Lifetime> lifetimes);

}  // namespace deeppipe
