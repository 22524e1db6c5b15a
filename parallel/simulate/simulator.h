// Times a plan as the executor runs it: no send is buffered, and a rank moves one message, or one
// group of them, at a time. Replicas run the same lists, so each waits only for its own likeness.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "parallel/plan/chain.h"
#include "parallel/plan/pipeline.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// When each action runs, by rank and position.
using Timeline = std::vector<std::vector<Span>>;

// `pipeline` has the plan's stages with their costs. Each rank begins the phase at its own time in
// `starts`, or at 0 if that is empty.
Timeline Simulate(const Pipeline& pipeline, const Machines& machines, const proto::Plan& plan,
                  Phase phase = Phase::kPipeline, std::span<const double> starts = {});

struct ActionPlace {
  int rank = 0;
  int position = 0;
};
// An action that would wait for ever, if there is one. Peers and slots must be in range.
std::optional<ActionPlace> FindStuckAction(const proto::Plan& plan, Phase phase);

// When the last action ends.
double EndOf(const Timeline& timeline);

}  // namespace deeppipe
