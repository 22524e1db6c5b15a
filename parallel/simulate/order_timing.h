// Times an order on ideal links, where a message arrives after a fixed delay and keeps neither rank
// busy.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "parallel/plan/pipeline.h"

namespace deeppipe {

struct OrderTiming {
  // By rank and position. In a deadlock, a rank's spans end before the task that it is stuck at.
  std::vector<std::vector<Span>> spans;
  // The rank of each task, in a sequence that puts every task after those that it needs.
  std::vector<int> sequence;
  double makespan = 0;
};

OrderTiming TimeOrder(const Pipeline& pipeline, const Order& order);

// The task whose result this one takes. B stands for B or BW.
std::optional<Task> Prerequisite(const Pipeline& pipeline, const Task& task);

// The time that the result of `from` takes to reach `to`, which needs it.
inline double LinkSeconds(const Pipeline& pipeline, const Task& from, const Task& to) {
  return from.stage == to.stage
             ? 0
             : pipeline.stages[std::min(from.stage, to.stage)].Link(from.is_forward());
}

// No order on this pipeline ends sooner.
double LowerBound(const Pipeline& pipeline, bool split);

// The most chunks on any rank that are forwarded and whose W has not ended.
int PeakChunks(const Order& order);

// One micro-batch's way through every stage and link, and back, as a mean over a run.
double MeanPathSeconds(const Pipeline& pipeline, bool split);
// How many times as long as that the way of a run's last micro-batch is.
double SlowestPathShare(const Pipeline& pipeline);
// The way of a run's last micro-batch, with the first stage's passes of the others before and after
// it.
double PathSeconds(const Pipeline& pipeline, bool split);

}  // namespace deeppipe
