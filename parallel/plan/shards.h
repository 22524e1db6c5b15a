// How replicas divide a stage's parameters, and how large the pieces of their exchange are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace deeppipe {

// `cuts` has each place at which a shard may begin, in order, and then the end. Returns the place
// at which each replica's shard begins, and then the end. The largest shard is as small as can be.
std::vector<int64_t> CutIntoShards(std::span<const int64_t> cuts, int replicas);
int64_t LargestShard(std::span<const int64_t> cuts, int replicas);

// An owner receives gradients in rounds, with a piece of this size from each other replica. That
// bounds its inbox, however large its shard is.
constexpr int64_t PieceBytes(int replicas) {
  constexpr int64_t kInboxBytes = 256 << 20;
  constexpr int64_t kLeast = 64 << 10;
  constexpr int64_t kMost = 16 << 20;
  return std::clamp(kInboxBytes / replicas / kLeast * kLeast, kLeast, kMost);
}

}  // namespace deeppipe
