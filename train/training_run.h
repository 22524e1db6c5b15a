// Runs a whole training job, from reading the user's config to saving the last checkpoint.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "parallel/comm/world.h"
#include "proto/config.pb.h"

namespace deeppipe {

struct TrainingRequest {
  proto::Config config;     // Only the keys that the user set.
  proto::Config arguments;  // Those of them that came as `key=value`.
  std::string data;         // A prepared corpus, or "synthetic".
  std::filesystem::path out;
  std::filesystem::path gradients;  // If set, receives the last step's raw gradients.
  std::filesystem::path cluster;    // If set, its costs steer the plan.
  std::filesystem::path trace;      // If set, receives the last step's timeline.
  bool time_operations = false;     // Print each rank's time by operation at the end.
  // Polled once a step, and during validation. If it holds on any rank, all of them save and stop.
  std::function<bool()> stop_requested;
};

enum class TrainingOutcome : uint8_t { kFinished, kStopped };

// A collective. It resumes if `out` holds a checkpoint. Bad input throws SharedError before
// anything in `out` has changed.
TrainingOutcome RunTraining(World& world, const TrainingRequest& request);

}  // namespace deeppipe
