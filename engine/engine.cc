#include "engine/engine.h"

#include <glog/logging.h>

#include <algorithm>
#include <utility>

#include "engine/input.h"
#include "engine/planning/costs.h"
#include "engine/planning/packing.h"
#include "engine/planning/split_search.h"
#include "model/config.h"
#include "model/description.h"
#include "parallel/planner.h"
#include "parallel/simulate/step_cost.h"
#include "runtime/ceilings.h"
#include "runtime/io/ticker.h"
#include "runtime/timed_backend.h"

namespace deeppipe {
namespace {

RankPlace PlaceIn(World& world, const proto::Config& config, Purpose purpose) {
  world.Together([&] { CheckLayout(config, world.size(), purpose); }, "the layout to be checked");
  std::vector<std::string> hosts(world.size());
  for (int rank = 0; rank < world.size(); ++rank) hosts[rank] = world.host(rank);
  return PlaceAmong(hosts, world.rank(), config.pipeline().data_parallel());
}

std::string AdviceOn(const Job& job, const JobPlan& planned, const proto::Cluster& cluster,
                     const Corpus& corpus) {
  constexpr double kWorthSaying = 4.0 / 3;
  const auto seconds_of = [](const JobPlan& one) {
    return TimeStep(one.chain, one.machines, one.plan).end;
  };
  const double seconds = seconds_of(planned);
  const std::optional<Split> faster =
      FindFasterSplit({.job = job,
                       .cluster = cluster,
                       .corpus = corpus,
                       .to_beat = seconds / kWorthSaying,
                       .most_plans = 2},
                      [&](const Job& other) { return seconds_of(PlanJob(other, cluster)); });
  if (!faster) return "";
  return fmt::format(
      "by estimate, {} would be {:.1f} times as fast. That changes the weights' bits, so it is "
      "left to you",
      faster->KeysBeside(job.config), seconds / faster->step_seconds);
}

}  // namespace

Engine::Engine(World& world, const proto::Config& config, const proto::CorpusInfo& corpus,
               const EngineOptions& options)
    : world_(world),
      config_(config),
      corpus_(corpus),
      purpose_(options.purpose),
      place_(PlaceIn(world, config, options.purpose)),
      device_(OpenDevice(world, config.runtime())),
      spec_(SpecOf(config, device_.all_have_bf16)),
      evaluation_spec_(spec_) {
  spec_.skipped_layers = evaluation_spec_.skipped_layers = options.skipped_layers;
  evaluation_spec_.capacity = CapacityToEvaluate(spec_, options.longest_validated);
  if (options.time_operations) {
    device_.backend = std::make_unique<TimedBackend>(std::move(device_.backend));
  }
  MakePlans(options);
  place_ = Regrouped(place_, job_.plan.replicas_together());
  world.Together(
      [&] {
        const bool training = options.purpose == Purpose::kTraining;
        Backend& backend = *device_.backend;
        backend.Prepare(ExtentsOf(evaluation_spec_));
        peak_flops_ = 1e12 * config.runtime().peak_tflops();
        if (training && peak_flops_ == 0) peak_flops_ = PeakFlops(backend, spec_.precision);
        stages_ = std::make_unique<Stages>(
            spec_, job_.plan,
            Stages::Options{.rank = place_.rank, .training = training, .replica = place_.replica},
            backend, *device_.transport);
        if (evaluation_spec_.capacity == spec_.capacity) return;
        roomier_stages_ = std::make_unique<Stages>(
            evaluation_spec_, job_.plan,
            Stages::Options{.rank = place_.rank, .training = false, .lender = stages_.get()},
            backend, *device_.transport);
      },
      "the stages to be allocated");
}

Resources Engine::ResourcesOfRanks() const {
  Resources resources = {
      .world_size = world_.size(), .on_gpu = device_.is_gpu, .threads = device_.threads};
  int host = 0;
  int before = place_.world_ranks.front();
  for (const int rank : place_.world_ranks) {
    if (world_.host(rank) != world_.host(std::exchange(before, rank))) ++host;
    resources.hosts.push_back(host);
    resources.memory_bytes.push_back(device_.memory_bytes[rank]);
  }
  return resources;
}

void Engine::MakePlans(const EngineOptions& options) {
  constexpr std::string_view kWhat = "the plan";
  world_.Together(
      [&] {
        Job job = {config_,         spec_, ResourcesOfRanks(),
                   options.purpose, {},    options.longest_validated};
        proto::Cluster cluster = TypicalCluster(device_.is_gpu);
        // Times matter only to the rank that plans. The others need the chain for its sizes.
        if (!world_.is_coordinator()) {
          job_ = DescribeJob(job, cluster);
          return;
        }
        const Ticker ticker("planning");
        if (!options.cluster_file.empty()) cluster = ReadCluster(options.cluster_file);
        const Corpus* corpus = options.corpus;
        if (corpus != nullptr) job.sequences = MeasurePacking(config_, *corpus).sequences;
        job_ = PlanJob(job, cluster);
        if (corpus != nullptr) advice_ = AdviceOn(job, job_, cluster, *corpus);
        forward_plan_ = options.purpose == Purpose::kTraining
                            ? PlanValidation(job_.chain, job_.machines, job_.plan)
                            : job_.plan;
        evaluation_plan_ = forward_plan_;
        if (evaluation_spec_.capacity == spec_.capacity) return;
        const JobPlan roomier = DescribeJob({config_, evaluation_spec_, job.resources}, cluster,
                                            job_.plan.replicas_together());
        evaluation_plan_ = PlanValidation(roomier.chain, roomier.machines, job_.plan);
      },
      kWhat);
  for (proto::Plan* plan : {&job_.plan, &forward_plan_, &evaluation_plan_}) {
    CHECK(plan->ParseFromString(world_.Broadcast(plan->SerializeAsString(), kWhat)));
  }
}

int64_t Engine::SpareBytes() const {
  return device_.memory_bytes[world_.rank()] -
         PlannedMemory(job_.chain, job_.plan)[place_.rank].total();
}

int64_t Engine::StateBytes() const {
  return PlannedMemory(job_.chain, job_.plan)[place_.rank].state;
}

std::unique_ptr<Executor> Engine::MakeExecutor(const proto::Plan& plan,
                                               ExecutorOptions::ParameterMemory parameter_memory) {
  ExecutorOptions options = {.rank = place_.rank,
                             .poison_slots = config_.runtime().poison_slots(),
                             .world_ranks = place_.OwnPipeline(),
                             .replica = place_.replica.index,
                             .parameter_memory = std::move(parameter_memory)};
  for (int replica = 0; replica < place_.replica.count; ++replica) {
    options.replica_ranks.push_back(place_.WorldRank(replica, place_.rank));
  }
  std::unique_ptr<Executor> executor;
  world_.Together(
      [&] {
        executor = std::make_unique<Executor>(plan, options, *device_.backend, *device_.transport);
      },
      "the slots to be allocated");
  executor->WarmLinks();
  return executor;
}

std::unique_ptr<Feed> Engine::MakeFeed(const ModelSpec& spec) {
  const FeedOptions options = {.windows = BatchShapeOf(config_.train()).microbatches,
                               .replica = place_.replica,
                               .seed = config_.train().seed(),
                               .eos = corpus_.eos_id(),
                               .mask = corpus_.unk_id()};
  return std::make_unique<Feed>(spec, options, *device_.backend);
}

}  // namespace deeppipe
