// Searches for the order of passes that gives a fixed pipeline its shortest step, within each
// rank's memory.
#pragma once

#include <cstdint>
#include <vector>

#include "parallel/plan/pipeline.h"
#include "parallel/schedule/search/priority_rule.h"
#include "parallel/schedule/search/task_graph.h"

namespace deeppipe {

// A trial dispatches the tasks by some keys, and justifies the result. The same calls always give
// the same order. Every rank must have the same number of stages.
class OrderSearch {
 public:
  // Micro-batches below `first_split` take BW, and the rest B and W.
  OrderSearch(Pipeline pipeline, std::vector<Caps> caps, int first_split);

  // Each returns the work that it did, counted in tasks tried.
  // Takes a valid order as a starting point, if it keeps within the caps.
  int64_t Offer(const Order& order);
  // Stops early at the lower bound. After one trial there is always an order.
  int64_t Improve(int trials);
  int64_t work_per_trial() const;

  const Pipeline& pipeline() const { return pipeline_; }
  double makespan() const { return best_.makespan; }
  Order order() const { return OrderOf(graph_, best_); }

 private:
  void Try(const PriorityRule& priority);
  void Shake();
  double Keep(Timetable timetable);

  Pipeline pipeline_;
  TaskGraph graph_;
  double lower_bound_;
  std::vector<PriorityRule> standard_;
  size_t trials_ = 0;
  SearchRandom random_;
  Timetable best_ = {.makespan = kForever};
  PriorityRule best_priority_;
  double best_priority_makespan_ = kForever;
};

}  // namespace deeppipe
