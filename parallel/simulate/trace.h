// Writes a step's timeline as a picture, or in the Trace Event format, which Perfetto and
// chrome://tracing open.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "parallel/simulate/simulator.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// What a trace of that name has near its start.
std::string_view TraceMarkOf(const std::filesystem::path& path);

struct TracedStep {
  std::string name;  // "predicted", or "measured, step 20".
  // By rank and action. Compute with an empty span is left out, and so are transfers' spans.
  Timeline timeline;
  Span closing;            // From the last pass's end to the step's.
  bool in_seconds = true;  // Otherwise the times have no unit.
};

// A name that ends in .svg gets a picture. In any other file each step is a process, with a thread
// for each rank, and an arrow leads from the task that makes a message to the one that takes it.
void WriteTrace(const std::filesystem::path& path, const proto::Plan& plan,
                std::span<const TracedStep> steps);

// Each rank timed its actions from its own start. This shifts the ranks, as little as it can, until
// no message arrives before it is made. What is left of `step_seconds` goes to the optimizer.
TracedStep MeasuredStep(std::string name, const proto::Plan& plan, Timeline timeline,
                        double step_seconds);

// Over links that keep no rank busy. The plan must have been lowered from this pipeline.
TracedStep IdealStep(const Pipeline& pipeline, const proto::Plan& plan);

TracedStep PredictedStep(const Chain& chain, const Machines& machines, const proto::Plan& plan);

}  // namespace deeppipe
