// Writes a step's timeline in the Trace Event format, which Perfetto and chrome://tracing open.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "parallel/simulate/simulator.h"
#include "proto/plan.pb.h"

namespace deeppipe {

inline constexpr std::string_view kTraceMark = R"({"displayTimeUnit": "ms", "traceEvents": [)";

struct TracedStep {
  std::string name;  // "predicted", or "measured, step 20".
  // By rank and action. Compute with an empty span is left out, and so are transfers' spans.
  Timeline timeline;
  std::vector<Span> optimizer;  // By rank.
};

// Each step is a process, with a thread for each rank. An arrow leads from the task that makes a
// message to the one that takes it.
void WriteTrace(const std::filesystem::path& path, const proto::Plan& plan,
                std::span<const TracedStep> steps);

// Each rank timed its actions from its own start. This shifts the ranks, as little as it can, until
// no message arrives before it is made. What is left of `step_seconds` goes to the optimizer.
TracedStep MeasuredStep(std::string name, const proto::Plan& plan, Timeline timeline,
                        double step_seconds);

TracedStep PredictedStep(const Chain& chain, const Machines& machines, const proto::Plan& plan);

}  // namespace deeppipe
