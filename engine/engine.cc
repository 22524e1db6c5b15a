#include "engine/engine.h"

#include <glog/logging.h>

#include <algorithm>

#include "engine/planning/costs.h"
#include "model/description.h"
#include "parallel/planner.h"
#include "runtime/ceilings.h"
#include "runtime/timed_backend.h"

namespace deeppipe {
namespace {

RankPlace PlaceIn(World& world, const proto::Config& config) {
  world.Together([&] { CheckLayout(config, world.size()); }, "the layout to be checked");
  std::vector<std::string> hosts(world.size());
  for (int rank = 0; rank < world.size(); ++rank) hosts[rank] = world.host(rank);
  return PlaceAmong(hosts, world.rank(), config.pipeline().data_parallel());
}

}  // namespace

Engine::Engine(World& world, const proto::Config& config, const proto::CorpusInfo& corpus,
               const EngineOptions& options)
    : world_(world),
      config_(config),
      corpus_(corpus),
      place_(PlaceIn(world, config)),
      device_(OpenDevice(world, config.runtime())),
      spec_(ModelSpec::From(config, device_.all_have_bf16)),
      evaluation_spec_(spec_) {
  evaluation_spec_.capacity = std::max(spec_.capacity, options.longest_evaluated);
  if (options.time_operations) {
    device_.backend = std::make_unique<TimedBackend>(std::move(device_.backend));
  }
  MakePlans(options);
  world.Together(
      [&] {
        const bool training = options.purpose == Purpose::kTraining;
        Backend& backend = *device_.backend;
        backend.Prepare(ExtentsOf(evaluation_spec_));
        peak_flops_ = 1e12 * config.runtime().peak_tflops();
        if (training && peak_flops_ == 0) peak_flops_ = MeasureFlops(backend, spec_.precision);
        stages_ = std::make_unique<Stages>(spec_, job_.plan, Stages::Options{place_.rank, training},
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
  const Extents extents = ExtentsOf(spec_);
  Resources resources = {.world_size = world_.size(),
                         .on_gpu = device_.is_gpu,
                         .on_one_host = world_.host(place_.world_ranks.back()) == world_.host(0),
                         .threads = device_.threads,
                         .logit_rows = device_.backend->LogitRows(extents),
                         .workspace_bytes = device_.backend->WorkspaceBytes(extents)};
  const auto host_of = [&](int rank) { return world_.host(place_.WorldRank(0, rank)); };
  int host = 0;
  for (int rank = 0; rank < place_.ranks; ++rank) {
    // All replicas run one plan, so it must suit the one with the least memory.
    int64_t memory = device_.memory_bytes[place_.WorldRank(0, rank)];
    for (int replica = 1; replica < place_.replica.count; ++replica) {
      memory = std::min(memory, device_.memory_bytes[place_.WorldRank(replica, rank)]);
    }
    resources.memory_bytes.push_back(memory);
    if (rank > 0 && host_of(rank) != host_of(rank - 1)) ++host;
    resources.hosts.push_back(host);
  }
  return resources;
}

void Engine::MakePlans(const EngineOptions& options) {
  constexpr std::string_view kWhat = "the plan";
  world_.Together(
      [&] {
        const Job job = {config_, spec_, ResourcesOfRanks(), options.purpose};
        proto::Cluster cluster = TypicalCluster(device_.is_gpu);
        // Times matter only to the rank that plans. The others need the chain for its sizes.
        if (!world_.is_coordinator()) {
          job_ = DescribeJob(job, cluster);
          return;
        }
        if (!options.cluster_file.empty()) cluster = ReadCluster(options.cluster_file);
        job_ = PlanJob(job, cluster);
        forward_plan_ = options.purpose == Purpose::kTraining
                            ? PlanValidation(job_.chain, job_.machines, job_.plan)
                            : job_.plan;
        evaluation_plan_ = forward_plan_;
        if (evaluation_spec_.capacity == spec_.capacity) return;
        const JobPlan roomier = DescribeJob({config_, evaluation_spec_, job.resources}, cluster);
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

std::unique_ptr<Executor> Engine::MakeExecutor(const proto::Plan& plan) {
  ExecutorOptions options = {.rank = place_.rank, .poison_slots = config_.runtime().poison_slots()};
  for (int rank = 0; rank < place_.ranks; ++rank) {
    options.world_ranks.push_back(place_.WorldRank(place_.replica.index, rank));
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
  const FeedOptions options = {.microbatches = config_.train().microbatches(),
                               .replica = place_.replica,
                               .seed = config_.train().seed(),
                               .eos = corpus_.eos_id(),
                               .mask = corpus_.unk_id()};
  return std::make_unique<Feed>(spec, options, *device_.backend);
}

}  // namespace deeppipe
