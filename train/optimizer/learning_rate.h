// The learning rate's schedules.
#pragma once

#include <cstdint>

#include "proto/checkpoint.pb.h"
#include "proto/config.pb.h"

namespace deeppipe {

// The peak rate of a run that sets none.
double DefaultRate(const proto::ModelConfig& model);

// The warm-up of a run that sets none.
int64_t DefaultWarmup(const proto::Config& config);

// Whether the rate depends on where the run will end.
bool NeedsTotalSteps(const proto::OptimizerConfig& config);

// Tells `progress` where the run will end, before a job's first step. If that, or a change from the
// keys `before`, moves the schedule, the rate does not jump, but ramps to the new one.
void SetSchedule(const proto::OptimizerConfig& before, const proto::OptimizerConfig& config,
                 int64_t total_steps, proto::Progress& progress);

// The rate of the step after `progress`.
double NextRate(const proto::OptimizerConfig& config, const proto::Progress& progress);

}  // namespace deeppipe
