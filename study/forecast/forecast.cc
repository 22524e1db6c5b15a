#include "study/forecast/forecast.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "data/batching/batcher.h"
#include "engine/planning/costs.h"
#include "model/config.h"
#include "model/description.h"
#include "parallel/schedule/memory.h"
#include "parallel/simulate/step_cost.h"
#include "runtime/cuda/sizes.h"
#include "study/forecast/jitter.h"

namespace deeppipe {
namespace {

Job JobOf(const ForecastRequest& request, const ModelSpec& spec) {
  const Workload& workload = request.workload;
  const Allotment share = Allot(request.cluster, workload.config.runtime(), request.world_size);
  Resources resources = {
      .world_size = request.world_size, .on_gpu = OnGpu(request.cluster), .threads = share.threads};
  for (int rank = 0; rank < request.world_size; ++rank) {
    resources.hosts.push_back(rank / share.ranks_per_host);
    if (share.memory_bytes > 0) resources.memory_bytes.push_back(share.memory_bytes);
  }
  if (resources.on_gpu) cuda::CheckExtents(ExtentsOf(spec));
  return {workload.config,
          spec,
          std::move(resources),
          Purpose::kTraining,
          workload.packing.sequences,
          LongestValidated(workload.config, workload.corpus)};
}

// A rank that has no room for the copy saves in the foreground.
std::vector<int64_t> SnapshotBytes(const ForecastRequest& request, const Forecast& forecast) {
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
  const Pipeline pipeline =
      MakePipeline(forecast.chain, forecast.machines, LayoutOf(forecast.plan), 1);
  const double copies = static_cast<double>(CountTrainedNumbers(forecast.spec)) /
                        static_cast<double>(CountParameters(forecast.spec));
  for (const StageCost& stage : pipeline.stages) {
    bytes[stage.rank] += std::llround(copies * static_cast<double>(stage.shard_bytes));
  }
  const int64_t limit = forecast.allotment.memory_bytes;
  for (size_t rank = 0; rank < bytes.size(); ++rank) {
    if (limit > 0 && forecast.memory[rank].total() + bytes[rank] > limit) bytes[rank] = 0;
  }
  return bytes;
}

// The plan and its times.
Forecast Predict(const ForecastRequest& request, const Job& job) {
  const proto::Cluster& cluster = request.cluster;
  const Allotment share = Allot(cluster, job.config.runtime(), request.world_size);
  JobPlan planned = PlanJob(
      job, request.steering == Steering::kByCluster ? cluster : TypicalCluster(OnGpu(cluster)));
  Forecast forecast = {DescribeJob(job, cluster, planned.plan.replicas_together()), job.spec, share,
                       job.config.train().microbatches()};
  forecast.plan = std::move(planned.plan);
  if (!planned.graphs_fit) LeaveOutGraphs(forecast);

  forecast.time = BreakDown(forecast.chain, forecast.machines, forecast.plan);
  // Replicas that are a micro-batch short idle for its time.
  const double used =
      1.0 * job.config.train().microbatches() / job.microbatches() / forecast.machines.replicas;
  forecast.time.imbalance += (1 - forecast.time.bubble()) * (1 - used);
  if (request.world_size > 1) {
    AddJitter(JitterOn(cluster, {job.spec, job.sequences, share.threads}), forecast);
  }
  return forecast;
}

double SecondsOnOneDevice(const Job& job, const proto::Cluster& cluster) {
  proto::Config config = job.config;
  config.clear_pipeline();
  const Resources one = {
      .on_gpu = job.resources.on_gpu, .hosts = {0}, .threads = job.resources.threads};
  const Chain chain =
      DescribeJob({config, job.spec, one, job.purpose, job.sequences}, cluster).chain;
  const Pipeline whole = MakePipeline(chain, {}, {{job.spec.units()}, {0}}, 1);
  return config.train().microbatches() * (whole.stages[0].forward + whole.stages[0].backward) +
         OptimizerSeconds(chain, whole);
}

// Of one rank.
double PeakFlops(const Job& job, const proto::Cluster& cluster) {
  if (job.config.runtime().peak_tflops() > 0) return 1e12 * job.config.runtime().peak_tflops();
  proto::Rates rates = cluster.rates();
  rates.MergeFrom(cluster.peak());
  const bool bf16 = job.spec.precision == DType::kBf16;
  return 1e12 * (bf16 ? rates.bf16_tflops() : rates.fp32_tflops()) *
         (job.resources.on_gpu ? 1 : job.resources.threads);
}

void AddWholeRun(const Workload& workload, Forecast& forecast) {
  const proto::TrainConfig& train = workload.config.train();
  if (!train.has_epochs()) {
    forecast.steps = train.steps();
  } else if (workload.corpus.info.documents()) {
    const BatchShape shape = BatchShapeOf(train);
    forecast.steps =
        MakeBatcher(*workload.corpus.train, shape, train.seed(), {})->StepsUntil(train.epochs());
  } else if (!workload.corpus.synthetic()) {
    // An assumed length does not change how a corpus is packed.
    proto::Config as_packed = workload.config;
    as_packed.mutable_train()->clear_sequence_tokens();
    const double per_step =
        MeasurePacking(as_packed, workload.corpus).examples * train.microbatches();
    forecast.steps = static_cast<double>(train.epochs()) *
                     std::ceil(static_cast<double>(workload.corpus.train->size()) / per_step);
  }
  forecast.checkpoint_bytes = CountTrainedNumbers(forecast.spec) * kFloatBytes;
  // Beside the periodic ones are the newest, the best, and one that is being written.
  const bool may_validate =
      train.validate_every() > 0 && (workload.corpus.valid || workload.corpus.synthetic());
  const int64_t most = int64_t{train.keep_checkpoints()} + (may_validate ? 3 : 2);
  forecast.checkpoints = train.save() ? most : 0;
}

}  // namespace

Forecast MakeForecast(const ForecastRequest& request) {
  const Workload& workload = request.workload;
  const ModelSpec spec = SpecOf(workload.config, request.cluster.native_bf16());
  const Job job = JobOf(request, spec);
  Forecast forecast = Predict(request, job);
  const double seconds = forecast.time.step_seconds();
  const double per_second = workload.config.train().microbatches() / seconds;
  forecast.tokens_per_second = workload.packing.target_tokens * per_second;
  forecast.flops_per_token = workload.packing.flops / workload.packing.target_tokens;
  forecast.mfu =
      workload.packing.flops * per_second / request.world_size / PeakFlops(job, request.cluster);
  forecast.efficiency = SecondsOnOneDevice(job, request.cluster) / request.world_size / seconds;
  forecast.memory = PlannedMemory(forecast.chain, forecast.plan);
  forecast.snapshot_bytes = SnapshotBytes(request, forecast);
  AddWholeRun(workload, forecast);
  return forecast;
}

std::optional<Split> FindFasterSplit(const ForecastRequest& request, double step_seconds,
                                     bool sizes) {
  const ModelSpec spec = SpecOf(request.workload.config, request.cluster.native_bf16());
  const Job job = JobOf(request, spec);
  return FindFasterSplit(
      {job, request.cluster, request.workload.corpus, step_seconds, sizes, sizes ? 8 : 4},
      [&](const Job& other) { return Predict(request, other).time.step_seconds(); });
}

}  // namespace deeppipe
