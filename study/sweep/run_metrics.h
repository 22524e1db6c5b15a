// Reads what a study needs from a run's `metrics.jsonl`.
#pragma once

#include <filesystem>

#include "proto/study.pb.h"

namespace deeppipe {

// Its speed is the median after the first `warmup_steps`, if it has more. It has a validation if
// its last step did. Throws std::runtime_error if the run has no step.
proto::TrialResult ReadRunMetrics(const std::filesystem::path& run, int warmup_steps);

}  // namespace deeppipe
