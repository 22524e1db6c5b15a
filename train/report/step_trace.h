// Gathers the timeline of the step that has just run.
#pragma once

#include <filesystem>
#include <span>

#include "engine/planning/job_plan.h"
#include "engine/rank_context.h"
#include "parallel/executor.h"
#include "train/report/metrics.h"

namespace deeppipe {

// A collective. The trace shows the first replica, and the predicted step beside it if asked. A
// trace that cannot be written is a warning, so that it never costs the run its checkpoint.
void WriteStepTrace(RankContext rank, const JobPlan& job, std::span<const Span> own,
                    const StepMetrics& metrics, bool with_prediction,
                    const std::filesystem::path& path);

}  // namespace deeppipe
