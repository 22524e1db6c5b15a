// Prints the log-probability that a trained model gives each line of a file.
#pragma once

#include <span>
#include <string>

#include "data/scoring_input.h"
#include "parallel/comm/world.h"
#include "store/checkpoint_list.h"

namespace deeppipe {

struct ScoringRequest {
  CheckpointChoice model;
  std::span<const std::string> overrides;
  ScoringFiles files;
};

// A collective. The coordinator prints one line for each target, to standard output.
void Score(World& world, const ScoringRequest& request);

}  // namespace deeppipe
