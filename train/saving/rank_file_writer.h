// Writes the file in which one rank saves its shards of the weights and of the moments.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "engine/weights.h"
#include "proto/checkpoint.pb.h"
#include "store/tensor_slices.h"
#include "train/optimizer/owned_state.h"

namespace deeppipe {

class RankFileWriter {
 public:
  // A run that has made no update yet has no moments to save.
  RankFileWriter(Backend& backend, const Weights& weights, std::span<const OwnedState> owned,
                 bool has_moments);

  int64_t SnapshotBytes() const;
  // Copies the state into `snapshot`, which it allocates if that is empty. Write then needs no back
  // end, and may run on another thread. Returns false if the host has no room for it.
  bool TakeSnapshot(Buffer& snapshot);
  // Without a snapshot, it stages the state through a small buffer.
  proto::RankFile Write(const std::filesystem::path& file) const;

 private:
  struct Source {
    OwnedState state;
    std::vector<TensorSlice> slices;
  };

  Backend& backend_;
  std::vector<Source> sources_;
  bool has_moments_;
  bool on_host_ = false;
};

}  // namespace deeppipe
