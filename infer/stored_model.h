// Opens a trained model for `score`, `translate` and `generate`.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "engine/engine.h"
#include "proto/checkpoint.pb.h"

namespace deeppipe {

struct StoredModel {
  std::filesystem::path run;
  proto::Manifest manifest;
  proto::Config config;  // The user's keys over the run's.

  // Throws UserError, also for a model without a decoder or a vocabulary.
  static StoredModel Open(const std::filesystem::path& run, std::span<const std::string> overrides);
  // As Open, with one pipeline over all ranks, and micro-batches that suit searches.
  static StoredModel OpenForDecoding(const std::filesystem::path& run,
                                     std::span<const std::string> overrides, int ranks);

  // A collective. The weights are the mean of the newest `average` checkpoints'. This
  // object must outlive the engine.
  std::unique_ptr<Engine> Load(World& world, int average) const;
};

}  // namespace deeppipe
