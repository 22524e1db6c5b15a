// Reads the user's `pipeline` keys as constraints on the plan, and checks that they can all be met.
#pragma once

#include <optional>
#include <vector>

#include "parallel/schedule/schedules.h"
#include "proto/config.pb.h"

namespace deeppipe {

struct Constraints {
  Schedule schedule = kAutoSchedule;
  std::optional<int> chunks;
  std::vector<int> units;  // By stage. Empty if the planner is to choose.
  std::optional<bool> recompute;
};

// A named schedule leaves nothing open but the partition. Throws UserError.
Constraints ReadConstraints(const proto::PipelineConfig& pipeline, int units, int ranks,
                            int microbatches);

// `pipeline.partition` as units per stage, with the head added to the last. Throws UserError.
std::vector<int> ReadPartition(const proto::PipelineConfig& pipeline, int units);

}  // namespace deeppipe
