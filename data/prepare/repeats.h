// Counts the pairs of a text that repeat an earlier one, and the held-out pairs that it has too.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <unordered_map>

#include "data/prepare/pair_reader.h"

namespace deeppipe {

// It keeps only the lowest hashes, so its memory is bounded. How closely those lie tells how many
// different pairs there are, to within about 0.1%.
class RepeatCounter {
 public:
  static constexpr size_t kUsualLimit = 1 << 21;
  explicit RepeatCounter(size_t most_hashes = kUsualLimit) : most_hashes_(most_hashes) {}

  // All of these come before the first Add.
  void HoldOut(const TextPair& pair);
  void Add(const TextPair& pair);

  bool is_exact() const { return highest_ == std::numeric_limits<uint64_t>::max(); }
  int64_t Repeats() const;
  // This count is always exact.
  int64_t held_out_and_added() const { return held_out_and_added_; }

 private:
  size_t most_hashes_;
  uint64_t highest_ = std::numeric_limits<uint64_t>::max();
  std::set<uint64_t> hashes_;
  int64_t added_ = 0;
  std::unordered_map<uint64_t, int64_t> held_out_;  // Those that have not been added yet.
  int64_t held_out_and_added_ = 0;
};

}  // namespace deeppipe
