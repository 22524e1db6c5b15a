#include "study/forecast/forecast.h"

#include <algorithm>
#include <numeric>

#include "engine/planning/costs.h"
#include "model/description.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/partition.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cuda/sizes.h"
#include "study/forecast/jitter.h"

namespace deeppipe {
namespace {

// A pipeline's ranks are consecutive, so its replicas are the first to be on other hosts.
Resources ResourcesOn(const ForecastRequest& request, const Allotment& share, const ModelSpec& spec,
                      int replicas) {
  Resources resources = {.world_size = request.world_size,
                         .on_gpu = OnGpu(request.cluster),
                         .on_one_host = request.world_size <= share.ranks_per_host,
                         .threads = share.threads};
  for (int rank = 0; rank < request.world_size / replicas; ++rank) {
    resources.hosts.push_back(rank / share.ranks_per_host);
    if (share.memory_bytes > 0) resources.memory_bytes.push_back(share.memory_bytes);
  }
  const Extents extents = ExtentsOf(spec);
  if (resources.on_gpu) {
    cuda::CheckExtents(extents);
    resources.logit_rows = cuda::LogitRows(extents);
    resources.workspace_bytes = cuda::WorkspaceBytes(extents);
  } else {
    const std::unique_ptr<Backend> backend = MakeCpuBackend(1);
    resources.logit_rows = backend->LogitRows(extents);
    resources.workspace_bytes = share.threads * backend->WorkspaceBytes(extents);
  }
  return resources;
}

// Weights and both of Adam's moments, of the parameters that the rank saves. A rank that has no
// room for the copy saves in the foreground.
std::vector<int64_t> SnapshotBytes(const ForecastRequest& request, const Forecast& forecast) {
  constexpr int kFields = 3;
  const proto::TrainConfig& train = request.workload.config.train();
  const auto comes_early = [&](int64_t every) {
    return every > 0 && (train.has_epochs() || every < train.steps());
  };
  const bool by_steps = comes_early(train.checkpoint_every()) ||
                        (request.workload.corpus.valid && comes_early(train.validate_every()));
  std::vector<int64_t> bytes(forecast.machines.ranks);
  if (OnGpu(request.cluster) || !train.save() || !(by_steps || train.checkpoint_minutes() > 0)) {
    return bytes;
  }
  bytes[forecast.plan.stages(0).rank()] = forecast.chain.tied_gradient_bytes;
  auto unit = forecast.chain.units.begin();
  for (const proto::Stage& stage : forecast.plan.stages()) {
    for (int i = 0; i < stage.units(); ++i) bytes[stage.rank()] += (unit++)->parameter_bytes;
  }
  const int64_t limit = forecast.allotment.memory_bytes;
  for (size_t rank = 0; rank < bytes.size(); ++rank) {
    bytes[rank] = kFields * bytes[rank] / forecast.machines.replicas;
    if (limit > 0 && forecast.memory[rank].total() + bytes[rank] > limit) bytes[rank] = 0;
  }
  return bytes;
}

Forecast Predict(const ForecastRequest& request, const proto::Config& config) {
  const proto::Cluster& cluster = request.cluster;
  const proto::TrainConfig& train = config.train();
  const int replicas = config.pipeline().data_parallel();
  const ModelSpec spec = ModelSpec::From(config, cluster.native_bf16());
  const Allotment share = Allot(cluster, config.runtime(), request.world_size);
  const Job job = {config, spec, ResourcesOn(request, share, spec, replicas)};

  Forecast forecast = {DescribeJob(job, cluster), spec, share};
  forecast.plan =
      PlanJob(job,
              request.steering == Steering::kByCluster ? cluster : TypicalCluster(OnGpu(cluster)))
          .plan;

  forecast.time = BreakDown(forecast.chain, forecast.machines, forecast.plan);
  // Replicas that are a micro-batch short idle for its time.
  const double used = 1.0 * train.microbatches() / job.microbatches() / replicas;
  forecast.time.imbalance += (1 - forecast.time.bubble()) * (1 - used);
  if (request.world_size > 1) AddJitter(JitterOn(cluster, spec, share.threads), forecast);
  forecast.tokens_per_second = request.workload.fill * train.microbatches() *
                               train.microbatch_tokens() / forecast.time.step_seconds();

  forecast.memory = PlannedMemory(forecast.chain, forecast.plan);
  forecast.snapshot_bytes = SnapshotBytes(request, forecast);
  return forecast;
}

// A micro-batch passes through every unit, and the others queue at the busiest rank.
double LeastSeconds(std::span<const double> units, int ranks, int microbatches) {
  const double total = std::reduce(units.begin(), units.end());
  return std::max(total, microbatches * std::max(total / ranks, std::ranges::max(units)));
}

}  // namespace

Forecast MakeForecast(const ForecastRequest& request) {
  return Predict(request, request.workload.config);
}

std::optional<ReplicaCount> FindFasterReplicaCount(const ForecastRequest& request,
                                                   double step_seconds) {
  proto::Config config = request.workload.config;
  const int own = config.pipeline().data_parallel();
  config.mutable_pipeline()->clear_plan();
  config.mutable_pipeline()->clear_partition();
  const ModelSpec spec = ModelSpec::From(config, request.cluster.native_bf16());
  const Allotment share = Allot(request.cluster, config.runtime(), request.world_size);
  const Job as_given = {config, spec, ResourcesOn(request, share, spec, own)};
  const std::vector<double> units =
      UnitSeconds(DescribeJob(as_given, request.cluster).chain, false);
  std::optional<ReplicaCount> best;
  // Short pipelines are quick to plan, and give the bound something to rule long ones out with.
  for (int replicas = std::min(request.world_size, config.train().microbatches()); replicas > 0;
       --replicas) {
    if (request.world_size % replicas != 0 || replicas == own) continue;
    config.mutable_pipeline()->set_data_parallel(replicas);
    const double bound =
        LeastSeconds(units, request.world_size / replicas,
                     static_cast<int>(CeilDiv(config.train().microbatches(), replicas)));
    if (bound >= step_seconds) continue;
    try {
      CheckLayout(config, request.world_size);
      const double seconds = Predict(request, config).time.step_seconds();
      if (seconds >= step_seconds) continue;
      step_seconds = seconds;
      best = {replicas, seconds};
    } catch (const UserError&) {
      continue;  // It does not fit, or the layers cannot fill its stages.
    }
  }
  return best;
}

}  // namespace deeppipe
