#include "engine/planning/job_plan.h"

#include <algorithm>
#include <cmath>

#include "engine/input.h"
#include "engine/planning/costs.h"
#include "model/config.h"
#include "parallel/planner.h"
#include "parallel/schedule/constraints.h"
#include "parallel/schedule/memory.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

// A window's slices stay with one replica.
int MicrobatchesOfAReplica(const proto::TrainConfig& train, int replicas) {
  return static_cast<int>(CeilDiv(BatchShapeOf(train).microbatches, replicas)) *
         WindowSlices(train);
}

// All replicas run one plan, so it must suit the one with the least memory.
Machines MachinesOf(const Resources& resources, int replicas) {
  Machines machines = {.ranks = resources.world_size / replicas, .replicas = replicas};
  machines.hosts.assign(resources.hosts.begin(), resources.hosts.begin() + machines.ranks);
  for (int place = 0; place < std::ssize(resources.memory_bytes); ++place) {
    if (place < machines.ranks) machines.memory_bytes.push_back(resources.memory_bytes[place]);
    int64_t& least = machines.memory_bytes[place % machines.ranks];
    least = std::min(least, resources.memory_bytes[place]);
  }
  return machines;
}

bool Passes(FunctionRef<void()> check) {
  try {
    check();
    return true;
  } catch (const UserError&) {
    return false;
  }
}

}  // namespace

int Job::microbatches() const {
  return MicrobatchesOfAReplica(config.train(), config.pipeline().data_parallel());
}

int CapacityToEvaluate(const ModelSpec& spec, int longest) {
  return spec.sliced() ? spec.capacity : std::max(spec.capacity, longest);
}

void CheckLayout(const proto::Config& config, int world_size, Purpose purpose) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    throw UserError("a job may have from 1 to {} ranks, not {}", kMaxWorldSize, world_size);
  }
  const int replicas = config.pipeline().data_parallel();
  if (world_size % replicas != 0) {
    throw UserError(
        "pipeline.data_parallel={} does not divide the {} rank(s) of this job; change it, or use a "
        "multiple of it as the number of ranks",
        replicas, world_size);
  }
  if (!config.pipeline().plan().empty()) return;
  const ModelSpec spec = SpecOf(config);
  const auto check = [&](int count) {
    ReadConstraints(config.pipeline(),
                    {spec.layer_units().first, spec.depth.total(), spec.slices()},
                    world_size / count, MicrobatchesOfAReplica(config.train(), count));
  };
  try {
    check(replicas);
  } catch (const UserError& error) {
    for (int more = replicas + 1; more <= world_size && purpose == Purpose::kTraining; ++more) {
      if (world_size % more != 0 || !Passes([&] { check(more); })) continue;
      throw UserError(
          "{}. To use all {} ranks, divide them among replicas, with pipeline.data_parallel={} or "
          "more",
          error.what(), world_size, more);
    }
    throw;
  }
}

JobPlan DescribeJob(const Job& job, const proto::Cluster& cluster) {
  const Resources& resources = job.resources;
  const bool training = job.purpose == Purpose::kTraining;
  // A run that saves evaluates its last weights, even without validation.
  const bool evaluates = training && (job.longest_validated > 0 || job.config.train().save());
  const bool graphs = resources.on_gpu && job.config.runtime().cuda_graphs();
  const ChainOptions options = {
      .training = training,
      .on_gpu = resources.on_gpu,
      .replicas = job.config.pipeline().data_parallel(),
      .microbatches = job.config.train().microbatches(),
      .threads = resources.threads,
      .evaluated_tokens = evaluates ? CapacityToEvaluate(job.spec, job.longest_validated) : 0,
      .validation_beam = evaluates ? ValidationBeam(job.config) : 0,
      .graph_bytes_per_kernel = graphs ? std::llround(1024 * cluster.graph_kib_per_kernel()) : 0};
  JobPlan described = {
      ModelChain(job.spec, CostsOn(cluster, {job.spec, job.sequences, resources.threads}), options),
      MachinesOf(resources, options.replicas)};
  SetLinks(cluster, resources.hosts.front() == resources.hosts.back(), described.machines);
  return described;
}

JobPlan PlanJob(const Job& job, const proto::Cluster& cluster) {
  JobPlan planned = DescribeJob(job, cluster);
  const auto plan = [&] {
    planned.plan = (job.purpose == Purpose::kTraining ? PlanTraining : PlanInference)(
        planned.chain, planned.machines, job.config.pipeline(), job.microbatches());
  };
  try {
    plan();
  } catch (const OutOfMemory&) {
    if (planned.chain.units.back().graph_bytes == 0) throw;
    LeaveOutGraphs(planned);
    plan();
  }
  return planned;
}

void LeaveOutGraphs(JobPlan& planned) {
  planned.graphs_fit = false;
  for (std::vector<Unit>* units : {&planned.chain.units, &planned.chain.tail_in_last_stage}) {
    for (Unit& unit : *units) unit.graph_bytes = 0;
  }
}

}  // namespace deeppipe
