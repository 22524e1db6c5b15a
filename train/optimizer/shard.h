// Shares a group of parameters out among replicas, each of which updates its own part.
#pragma once

#include <cstdint>

#include "engine/place.h"
#include "model/parameters/tensor_table.h"

namespace deeppipe {

// Whole segments of a table, and the elements that they span. It may be empty.
struct Shard {
  Range segments;
  int64_t first = 0;
  int64_t size = 0;
};

Shard ShardOf(const TensorTable& table, Range segments, Replica replica);

}  // namespace deeppipe
