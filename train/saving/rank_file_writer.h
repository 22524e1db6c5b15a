// Writes the file in which one rank saves its shards of the weights and of Adam's moments.
#pragma once

#include <array>
#include <filesystem>
#include <span>
#include <vector>

#include "proto/checkpoint.pb.h"
#include "store/tensor_slices.h"
#include "train/optimizer/optimizer.h"

namespace deeppipe {

class RankFileWriter {
 public:
  RankFileWriter(Backend& backend, const Weights& weights, std::span<const OwnedState> owned);

  int64_t SnapshotBytes() const;
  // Copies the state into `snapshot`, which it allocates if that is empty. Write then needs no back
  // end, and may run on another thread. Returns false if the host has no room for it.
  bool TakeSnapshot(Buffer& snapshot);
  // Without a snapshot, it stages the state through a small buffer.
  proto::RankFile Write(const std::filesystem::path& file) const;

 private:
  struct Source {
    Shard shard;
    std::array<const float*, 3> fields;  // By Field, each starting at `shard.first`.
    std::vector<TensorSlice> slices;
  };

  Backend& backend_;
  std::vector<Source> sources_;
  bool on_host_ = false;
};

}  // namespace deeppipe
