// Times a plan as the executor runs it: no send is buffered, and a rank moves one message at a
// time.
#pragma once

#include <optional>
#include <vector>

#include "parallel/plan/chain.h"
#include "parallel/plan/pipeline.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// When each action runs, by rank and position.
using Timeline = std::vector<std::vector<Span>>;

Timeline Simulate(const Chain& chain, const Machines& machines, const proto::Plan& plan);

struct ActionPlace {
  int rank = 0;
  int position = 0;
};
// An action that would wait for ever, if there is one. Peers and slots must be in range.
std::optional<ActionPlace> FindStuckAction(const proto::Plan& plan);

// When the last action ends.
double EndOf(const Timeline& timeline);

}  // namespace deeppipe
