// Gives each task a priority for list scheduling, from a few numbers that a search can vary. A rule
// sketches a timetable for one micro-batch, in which every pass takes one tick, and repeats it for
// the others. The earlier a task comes in that sketch, the more urgent it is.
#pragma once

#include <array>
#include <random>
#include <vector>

#include "parallel/schedule/search/dispatch.h"
#include "parallel/schedule/search/task_graph.h"

namespace deeppipe {

struct PriorityRule {
  // Ticks for a hop to a higher rank and to a lower one. Longer hops hold more memory, and leave
  // more slack.
  double down = 1;
  double up = 1;
  // Extra ticks for a hop within a rank: on the way out, at the loss, and on the way back.
  std::array<int, 3> turns = {};
  // Micro-batches set out in this many groups, `spacing` ticks apart in each. With 0 they set out
  // evenly, and the path steps around ticks that its ranks have given to other passes.
  int groups = 0;
  double spacing = 3;
  double backward_bias = 0;  // Added to the key of every B.
  DispatchRules dispatch;
};

// The standard's distributions differ between libraries; its engines do not.
class SearchRandom {
 public:
  double Real(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_()) / 0x1p32;
  }
  int Below(int count) { return static_cast<int>(engine_() % count); }

 private:
  std::mt19937 engine_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): equal inputs must give equal plans.
};

std::vector<double> Keys(const TaskGraph& graph, const PriorityRule& priority);

// Rules that are often good, best first. The first cannot deadlock.
std::vector<PriorityRule> StandardPriorityRules(const TaskGraph& graph);
PriorityRule RandomPriorityRule(const TaskGraph& graph, SearchRandom& random);
PriorityRule Mutate(const TaskGraph& graph, PriorityRule priority, SearchRandom& random);

}  // namespace deeppipe
