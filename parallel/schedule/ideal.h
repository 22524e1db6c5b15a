// Builds and times schedules as papers compare them, with equal stages and links that never queue.
// `deeppipe simulate` uses it.
#pragma once

#include <optional>
#include <string>

#include "parallel/plan/pipeline.h"
#include "parallel/schedule/schedules.h"

namespace deeppipe {

// Of one micro-batch over one rank's whole share, and of one message.
struct IdealCosts {
  double forward = 1;
  double input_gradient = 1;
  double weight_gradient = 1;
  double latency = 0;
  // The share of F and B that grows along a run of slices, evenly from nothing to twice its mean.
  double growing_share = 0;
};

struct IdealJob {
  Schedule schedule = kAutoSchedule;
  int ranks = 1;
  int microbatches = 1;
  std::optional<int> chunks;
  IdealCosts costs;
  std::optional<double> max_in_flight;  // At least `slices`.
  int slices = 1;                       // In a run. It divides `microbatches`.
};

struct IdealSchedule {
  Pipeline pipeline;
  Order order;
  double makespan = 0;
  double bubble = 0;
  double peak_in_flight = 0;  // In micro-batches over one rank's whole share.
};

// The job's numbers must be positive and finite, though a cost may be 0. Throws UserError, in terms
// of the flags of `simulate`, if the job is too large or the schedule cannot do as it asks.
IdealSchedule ScheduleIdeal(const IdealJob& job);

// Times the order of a plan file, with all of its stages taken as equal. Throws UserError.
IdealSchedule TimePlanFile(const std::string& path, const IdealCosts& costs);

}  // namespace deeppipe
