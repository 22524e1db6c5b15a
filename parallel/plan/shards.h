// How replicas divide a stage's parameters, and in which rings they exchange them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace deeppipe {

// `cuts` has each place at which a shard may begin, in order, and then the end. Returns the place
// at which each shard begins, and then the end. The largest shard is as small as can be.
std::vector<int64_t> CutIntoShards(std::span<const int64_t> cuts, int replicas);
int64_t LargestShard(std::span<const int64_t> cuts, int replicas);

// Replicas exchange their shards in a ring. From 16 up, a multiple of 8 does so in two steps:
// within groups of 8, which can share a host, and across the groups, with an eighth of the bytes.
// The groups fix the order of sums, so they follow from the number of replicas alone.
class ReplicaRings {
 public:
  static constexpr int kGroup = 8;

  explicit constexpr ReplicaRings(int replicas)
      : members_(replicas % kGroup == 0 ? kGroup : replicas), groups_(replicas / members_) {}

  // Each of these is for a ring across the groups, or else for the ring within one.
  constexpr int Size(bool across) const { return across ? groups_ : members_; }
  constexpr int PlaceOf(int replica, bool across) const {
    return across ? replica / members_ : replica % members_;
  }
  constexpr int ReplicaAt(int own, int offset, bool across) const {
    const int place = PlaceOf(own, across);
    return own + ((place + offset) % Size(across) - place) * (across ? members_ : 1);
  }
  // The shards that a replica adds up for its ring, which lie side by side. Across the groups, that
  // is the one that it owns.
  constexpr int FirstShard(int replica, bool across) const {
    return replica % members_ * groups_ + (across ? replica / members_ : 0);
  }
  constexpr int Shards(bool across) const { return across ? 1 : groups_; }

  // Gradients go in rounds, with a piece of this size from each other replica of the ring. That
  // bounds the receiver's inbox, however large its shard is.
  constexpr int64_t PieceBytes() const {
    constexpr int64_t kInboxBytes = 256 << 20;
    constexpr int64_t kLeast = 64 << 10;
    constexpr int64_t kMost = 16 << 20;
    return std::clamp(kInboxBytes / std::max(members_, groups_) / kLeast * kLeast, kLeast, kMost);
  }

 private:
  int members_;
  int groups_;
};

}  // namespace deeppipe
