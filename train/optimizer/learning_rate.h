// The learning rate's schedules.
#pragma once

#include <cstdint>

#include "proto/config.pb.h"

namespace deeppipe {

// The peak rate of a run that sets none.
double DefaultRate(const proto::ModelConfig& model);

// Whether the rate depends on where the run will end.
bool NeedsTotalSteps(const proto::OptimizerConfig& config);

// `step` counts from 1 to `total_steps`.
double LearningRate(const proto::OptimizerConfig& config, int64_t step, int64_t total_steps);

}  // namespace deeppipe
