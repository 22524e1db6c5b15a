// Reads and writes plan files. A plan file lists only the stages and each rank's passes, and the
// transfers and the memory are added when it is read.
#pragma once

#include <string>

#include "parallel/plan/chain.h"
#include "proto/config.pb.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// Reads `pipeline.plan`, checks it against the chain and the other keys, and adds the transfers
// and slots. Throws UserError.
proto::Plan ReadPlanFile(const Chain& chain, const Machines& machines,
                         const proto::PipelineConfig& pipeline, int microbatches);

// As above, for a file that has been read. Errors begin with `origin`.
proto::Plan CompletePlan(const proto::Plan& file, const std::string& origin, const Chain& chain,
                         const Machines& machines, const proto::PipelineConfig& pipeline,
                         int microbatches);

inline constexpr std::string_view kPlanFileMark = "# A plan for pipeline.plan.";

// Text that ReadPlanFile accepts, with one action to a line.
std::string PlanFileText(const proto::Plan& plan);

}  // namespace deeppipe
