// Plans a job for a cluster, and predicts its step time and memory, without building the model.
#pragma once

#include <optional>
#include <vector>

#include "engine/planning/split_search.h"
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
  int microbatches = 0;  // Over all replicas.
  Breakdown time;
  // The idle share that is due to ranks' drifting speeds, beside those of `time`.
  double jitter = 0;
  std::vector<RankMemory> memory;  // By rank of the pipeline.
  // What a CPU rank adds while it saves a checkpoint in the background, if the run has such saves.
  std::vector<int64_t> snapshot_bytes;
  double tokens_per_second = 0;  // Target tokens, without padding.
  double flops_per_token = 0;
  double mfu = 0;
  // The speed as a share of what as many lone devices would have, each with memory enough.
  double efficiency = 0;
  std::optional<double> steps;  // Of the whole run, unless that takes a corpus to know.
  int64_t checkpoint_bytes = 0;
  int64_t checkpoints = 0;  // The most that are on disk at once.

  double bubble() const { return time.bubble() + jitter; }
  int64_t PeakBytes(int rank) const { return memory[rank].total() + snapshot_bytes[rank]; }
};

// Throws OutOfMemory if nothing fits, and UserError for other bad input.
Forecast MakeForecast(const ForecastRequest& request);

// The fastest other split of the job's step, if one fits and beats `step_seconds`. Without `sizes`,
// only the number of replicas changes.
std::optional<Split> FindFasterSplit(const ForecastRequest& request, double step_seconds,
                                     bool sizes);

}  // namespace deeppipe
