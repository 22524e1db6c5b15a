#include "engine/planning/job_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/input.h"
#include "engine/place.h"
#include "engine/planning/costs.h"
#include "model/config.h"
#include "parallel/plan/shards.h"
#include "parallel/planner.h"
#include "parallel/schedule/constraints.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/search/layout_search.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

// A window's slices stay with one replica.
int MicrobatchesOfAReplica(const proto::TrainConfig& train, int replicas) {
  return static_cast<int>(CeilDiv(BatchShapeOf(train).microbatches, replicas)) *
         WindowSlices(train);
}

// All replicas run one plan, so it must suit the one with the least memory.
Machines MachinesOf(const Resources& resources, const proto::Cluster& cluster, int replicas,
                    int together) {
  Machines machines = {.ranks = resources.world_size / replicas,
                       .within_host = LinkOf(cluster.within_host()),
                       .between_hosts = LinkOf(cluster.between_hosts()),
                       .replicas = replicas,
                       .replicas_together = together};
  machines.between_replicas = machines.between_groups = machines.within_host;
  const ReplicaRings rings(replicas);
  for (int rank = 0; rank < machines.ranks; ++rank) {
    const auto position = [&](int replica) {
      return PositionOf(replica, rank, machines.ranks, together);
    };
    const auto leaves_host = [&](int replica, bool across) {
      return resources.hosts[position(replica)] !=
             resources.hosts[position(rings.ReplicaAt(replica, 1, across))];
    };
    machines.hosts.push_back(resources.hosts[position(0)]);
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int replica = 0; replica < replicas; ++replica) {
      if (leaves_host(replica, false)) machines.between_replicas = machines.between_hosts;
      if (leaves_host(replica, true)) machines.between_groups = machines.between_hosts;
      if (!resources.memory_bytes.empty())
        least = std::min(least, resources.memory_bytes[position(replica)]);
    }
    if (!resources.memory_bytes.empty()) machines.memory_bytes.push_back(least);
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

JobPlan DescribeJob(const Job& job, const proto::Cluster& cluster, int replicas_together) {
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
  return {
      ModelChain(job.spec, CostsOn(cluster, {job.spec, job.sequences, resources.threads}), options),
      MachinesOf(resources, cluster, options.replicas, replicas_together)};
}

JobPlan PlaceJob(const Job& job, const proto::Cluster& cluster) {
  JobPlan by_pipeline = DescribeJob(job, cluster);
  const proto::PipelineConfig& keys = job.config.pipeline();
  const std::vector<int>& hosts = job.resources.hosts;
  if (job.purpose != Purpose::kTraining || !keys.plan().empty() ||
      by_pipeline.machines.ranks == 1 || keys.data_parallel() == 1 ||
      hosts.front() == hosts.back()) {
    return by_pipeline;
  }
  const int group = ReplicaRings(keys.data_parallel()).Size(/*across=*/false);
  JobPlan by_stage = {by_pipeline.chain,
                      MachinesOf(job.resources, cluster, keys.data_parallel(), group)};
  const auto seconds = [&](const JobPlan& one) {
    return OutlookOf(one.chain, one.machines, keys, job.microbatches()).likely_seconds;
  };
  return seconds(by_stage) < seconds(by_pipeline) ? by_stage : by_pipeline;
}

JobPlan PlanJob(const Job& job, const proto::Cluster& cluster) {
  JobPlan planned = PlaceJob(job, cluster);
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
