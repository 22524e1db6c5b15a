// Describes a job to the planner. `train` does so for the devices that it has opened, and `plan`
// for those of a cluster file, so the two cannot disagree.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/planning/model_chain.h"
#include "proto/cluster.pb.h"
#include "proto/plan.pb.h"

namespace deeppipe {

enum class Purpose : uint8_t { kTraining, kInference };

// The most ranks that a job may have, over all replicas.
inline constexpr int kMaxWorldSize = 1 << 16;

// Refuses, at once, a job that is too large to plan or whose keys do not suit that many ranks.
// Throws UserError.
void CheckLayout(const proto::Config& config, int world_size, Purpose purpose = Purpose::kTraining);

// What the ranks of a job are given.
struct Resources {
  int world_size = 1;
  bool on_gpu = false;
  // These two have an entry for each rank. Ranks that share a host are neighbours.
  // Without `memory_bytes`, there is no limit.
  std::vector<int> hosts;
  std::vector<int64_t> memory_bytes;
  int threads = 1;
};

struct Job {
  const proto::Config& config;
  const ModelSpec& spec;
  Resources resources;
  Purpose purpose = Purpose::kTraining;
  proto::Sequences sequences;
  int longest_validated = 0;  // The tokens on a side that validation must hold. 0 if there is none.

  // The most that one replica runs in a step.
  int microbatches() const;
};

// The rows of a micro-batch in a job that evaluates sequences of up to `longest` tokens. A job that
// trains on slices has windows of that length, and evaluates them in slices too.
int CapacityToEvaluate(const ModelSpec& spec, int longest);

struct JobPlan {
  Chain chain;
  Machines machines;
  proto::Plan plan;  // Of a training step, or of a forward pass if the purpose is inference.
  bool graphs_fit = true;
};

// Gives the chain and the machines their costs on the cluster, and leaves the plan empty.
JobPlan DescribeJob(const Job& job, const proto::Cluster& cluster, int replicas_together = 1);
// Also chooses whether a host is to have neighbouring stages, or the same stages of several
// replicas.
JobPlan PlaceJob(const Job& job, const proto::Cluster& cluster);

// Also chooses the plan. Throws OutOfMemory if nothing fits, and UserError for other bad input.
JobPlan PlanJob(const Job& job, const proto::Cluster& cluster);

// A stage runs without CUDA graphs if they find no room, so they never make a job too large.
void LeaveOutGraphs(JobPlan& planned);

}  // namespace deeppipe
