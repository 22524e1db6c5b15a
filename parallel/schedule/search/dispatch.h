// Builds a timetable by list scheduling. It steps forward in time, and each rank that is free takes
// its most urgent task that is ready.
#pragma once

#include <limits>
#include <optional>
#include <span>

#include "parallel/schedule/search/task_graph.h"

namespace deeppipe {

inline constexpr double kForever = std::numeric_limits<double>::infinity();

// A rank takes the F or B with the lowest key among those that have arrived and fit. It runs a W
// when it needs the memory, or when it would otherwise idle.
struct DispatchRules {
  // How far a task's key may be above the lowest of the rank's forwards, if it is a forward, and
  // above the lowest of all its tasks. A finite lead can deadlock.
  double forward_lead = kForever;
  double lead = kForever;
  // A rank idles for a task with a lower key that arrives within this share of the ready one's
  // time.
  double patience = 0;
  // A W fills a gap that is at least this share of its time.
  double least_gap = 0;
};

// `keys` has an entry for each task. Returns nothing if the rules deadlock, or once the step is
// sure to outlast `give_up_at`.
std::optional<Timetable> Dispatch(const TaskGraph& graph, std::span<const double> keys,
                                  const DispatchRules& rules, double give_up_at);

}  // namespace deeppipe
