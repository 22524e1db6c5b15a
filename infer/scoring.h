// Prints the log-probability that a trained model gives each line of a file.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "data/scoring_input.h"
#include "parallel/comm/world.h"

namespace deeppipe {

struct ScoringRequest {
  std::filesystem::path model;
  std::span<const std::string> overrides;
  int average = 1;
  ScoringFiles files;
};

// A collective. The coordinator prints one line for each target, to standard output.
void Score(World& world, const ScoringRequest& request);

}  // namespace deeppipe
