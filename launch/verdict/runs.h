// Reads finished training runs, and compares them.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "launch/verdict/report.h"

namespace deeppipe::verdict {

struct Step {
  double loss = 0;
  double grad_norm = 0;
  double source_tokens = 0;
  double target_tokens = 0;
  double seconds = 0;
};

// Throws if there is none, or if a loss or a gradient was not finite.
std::vector<Step> ReadSteps(const std::filesystem::path& run);
// All that the run reported at its last step.
Measurement LastMetrics(const std::filesystem::path& run);

// Each is relative to the reference's.
struct Differences {
  double loss = 0;          // The largest of any step.
  double gradient = 0;      // Of the last step's whole gradient, by norm.
  double worst_tensor = 0;  // Likewise, of the tensor where it is largest.
};
Differences Compare(const std::filesystem::path& run, const std::filesystem::path& reference);
// It passes if they are as small as rounding in fp32 leaves them.
Finding Closeness(std::string_view what, const Differences& differences);

// Throws unless every loss and norm, and the last step's gradients, have equal bits.
void RequireEqualBits(const std::filesystem::path& run, const std::filesystem::path& reference);

}  // namespace deeppipe::verdict
