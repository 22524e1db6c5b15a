// The open checkpoints from which a command takes its model: one, or several to average.
#pragma once

#include <filesystem>
#include <list>
#include <span>

#include "model/parameters/tensor_table.h"
#include "store/checkpoint.h"

namespace deeppipe {

// The constructor and ReadWeights throw DamagedCheckpoint.
class StoredRun {
 public:
  explicit StoredRun(std::span<const std::filesystem::path> newest_first)
      : readers_(newest_first.begin(), newest_first.end()) {}

  // These three are of the newest.
  CheckpointReader& reader() { return readers_.front(); }
  const std::filesystem::path& checkpoint() const { return readers_.front().folder(); }
  const proto::Manifest& manifest() const { return readers_.front().manifest(); }

  std::vector<int64_t> Steps() const;
  // The mean over the checkpoints.
  void ReadWeights(const TensorInfo& tensor, std::span<float> values);

 private:
  std::list<CheckpointReader> readers_;
};

}  // namespace deeppipe
