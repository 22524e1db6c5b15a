// Holds a pipeline's tasks in flat arrays, which the search for an order can go through quickly.
#pragma once

#include <array>
#include <vector>

#include "parallel/plan/pipeline.h"

namespace deeppipe {

// What one rank may hold at once, counted in stages of one micro-batch.
struct Caps {
  int activations = 0;  // From F until W ends. At least a run on each of the rank's stages.
  int gradients = 0;    // From B until W ends. At least 1.

  Caps operator+(const Caps& other) const {
    return {activations + other.activations, gradients + other.gradients};
  }
  bool Within(const Caps& caps) const {
    return activations <= caps.activations && gradients <= caps.gradients;
  }
};

// A pass is one kind of work on one stage, and a task is a pass on one micro-batch. With S stages,
// passes 0 to 2S - 1 are a micro-batch's path down through F and back through B; the W follow.
//
// The search numbers micro-batches by their turn in each pass, so every pass takes them in
// ascending order. In a run, the numbers of B and W are thus the mirror image of those of F.
class TaskGraph {
 public:
  struct Edge {
    int pass = -1;  // -1 for none.
    double lag = 0;
    bool mirrors = false;  // Whether it joins the last F with the first B.
  };
  struct Pass {
    proto::Action::Kind kind = proto::Action::F;  // F, B or W.
    int stage = 0;
    int rank = 0;
    double seconds = 0;
    double unsplit_seconds = 0;
    double growth = 0;  // From one turn to the next, within a run.
    Edge before;
    std::array<Edge, 2> after;  // Along the path, and to W.
  };

  // Micro-batches below `first_split` take BW, and have no W.
  TaskGraph(const Pipeline& pipeline, std::vector<Caps> caps, int first_split);

  int ranks() const { return static_cast<int>(caps_.size()); }
  int stages() const { return static_cast<int>(passes_.size()) / 3; }
  int microbatches() const { return microbatches_; }
  int run_length() const { return run_length_; }
  int first_split() const { return first_split_; }
  int tasks() const { return stages() * (3 * microbatches_ - first_split_); }
  const Caps& caps(int rank) const { return caps_[rank]; }
  const Pass& pass(int index) const { return passes_[index]; }
  // The mean time of a task, and a difference in time that is only rounding.
  double typical_seconds() const { return typical_seconds_; }
  double epsilon() const { return 1e-8 * typical_seconds_; }

  int PassOf(const Task& task) const;
  // Tables with an entry for each task.
  int cells() const { return 3 * stages() * microbatches_; }
  int Cell(int pass, int microbatch) const { return pass * microbatches_ + microbatch; }

  double Seconds(int pass, int microbatch) const {
    const Pass& own = passes_[pass];
    return (microbatch < first_split_ ? own.unsplit_seconds : own.seconds) +
           own.growth * places_[microbatch];
  }
  int Mirror(int microbatch) const {
    return microbatch - static_cast<int>(2 * places_[microbatch]);
  }
  // The number that a micro-batch has at an edge's other end.
  int Across(const Edge& edge, int microbatch) const {
    return edge.mirrors ? Mirror(microbatch) : microbatch;
  }
  // What a task adds to its rank's holdings.
  Caps Growth(int pass, int microbatch) const {
    if (passes_[pass].kind == proto::Action::F) return {1, 0};
    if (passes_[pass].kind == proto::Action::W) return {-1, -1};
    return microbatch < first_split_ ? Caps{-1, 0} : Caps{0, 1};
  }

 private:
  std::vector<Pass> passes_;
  std::vector<Caps> caps_;
  int microbatches_;
  int run_length_;
  int first_split_;
  std::vector<double> places_;  // By micro-batch, from the middle of its run.
  double typical_seconds_ = 0;
};

// An order with times. Every task lasts a little, so sorting by start puts it after what it needs.
struct Timetable {
  struct Entry {
    Span span;
    int pass = 0;
    int microbatch = 0;
  };
  std::vector<std::vector<Entry>> ranks;
  double makespan = 0;
};

Order OrderOf(const TaskGraph& graph, const Timetable& timetable);
// The order must split the same backwards as the graph.
Timetable TimetableOf(const TaskGraph& graph, const Pipeline& pipeline, const Order& order);

}  // namespace deeppipe
