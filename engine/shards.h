// Shares a group of parameters out among replicas, each of which updates its own part.
#pragma once

#include <cstdint>
#include <vector>

#include "model/parameters/tensor_table.h"

namespace deeppipe {

// Whole segments of a table, and the elements that they span. It may be empty.
struct Shard {
  Range segments;
  int64_t first = 0;
  int64_t size = 0;
};

// The elements at which a shard of these segments may begin, and then their end.
std::vector<int64_t> ShardCuts(const TensorTable& table, Range segments);

// In the order of their elements. ReplicaRings says which replica owns which.
std::vector<Shard> ShardsOf(const TensorTable& table, Range segments, int replicas);

}  // namespace deeppipe
