// Plans a job for a cluster, and predicts its step time and memory, without building the model.
#pragma once

#include <optional>
#include <vector>

#include "engine/planning/job_plan.h"
#include "parallel/planner.h"
#include "parallel/simulate/breakdown.h"
#include "study/forecast/workload.h"

namespace deeppipe {

// Whose costs choose the plan. `train` goes by typical ones unless it is given a cluster file, and
// a forecast is of the plan that it would run.
enum class Steering : uint8_t { kByCluster, kByTypicalCosts };

// Its config and its size must have passed CheckLayout.
struct ForecastRequest {
  const Workload& workload;
  const proto::Cluster& cluster;
  int world_size = 1;
  Steering steering = Steering::kByCluster;
};

struct Forecast : JobPlan {
  ModelSpec spec;
  Allotment allotment;
  Breakdown time;
  // The idle share that is due to ranks' drifting speeds, beside those of `time`.
  double jitter = 0;
  std::vector<RankMemory> memory;  // By rank of the pipeline.
  // What a CPU rank adds while it saves a checkpoint in the background, if the run has such saves.
  std::vector<int64_t> snapshot_bytes;
  double tokens_per_second = 0;  // Target tokens, without padding.

  double bubble() const { return time.bubble() + jitter; }
  int64_t PeakBytes(int rank) const { return memory[rank].total() + snapshot_bytes[rank]; }
};

// Throws OutOfMemory if nothing fits, and UserError for other bad input.
Forecast MakeForecast(const ForecastRequest& request);

struct ReplicaCount {
  int replicas = 1;
  double step_seconds = 0;
};
// The fastest other number of replicas for the job's ranks, if one fits and beats `step_seconds`.
std::optional<ReplicaCount> FindFasterReplicaCount(const ForecastRequest& request,
                                                   double step_seconds);

}  // namespace deeppipe
