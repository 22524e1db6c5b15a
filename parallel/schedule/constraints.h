// Reads the user's `pipeline` keys as constraints on the plan, and checks that they can all be met.
#pragma once

#include <optional>
#include <string>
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

// Throws UserError.
Constraints ReadConstraints(const proto::PipelineConfig& pipeline, ChainShape shape, int ranks,
                            int microbatches);
// Gives a named schedule its usual chunks, and no recomputation, unless the user has chosen.
Constraints WithDefaults(Constraints constraints, ChainShape shape, int ranks);

// A partition as users write it.
struct WrittenPartition {
  std::vector<int> layers;       // By stage.
  std::vector<int> head_slices;  // For the last stages. If it is empty, the layers decide.
  // How errors name the two.
  std::string layers_name = "pipeline.partition";
  std::string slices_name = "pipeline.head_slices";
};
// The units of each stage, or nothing if no layers are given. Throws UserError.
std::vector<int> UnitsOf(const WrittenPartition& partition, ChainShape shape);
std::vector<int> ReadPartition(const proto::PipelineConfig& pipeline, ChainShape shape);

}  // namespace deeppipe
