#include "launch/verdict/parts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "launch/verdict/learning.h"
#include "launch/verdict/models.h"
#include "launch/verdict/runs.h"
#include "launch/verdict/shape.h"
#include "launch/verdict/speed.h"
#include "launch/verdict/stored.h"
#include "launch/verdict/tuning.h"

namespace deeppipe::verdict {
namespace {

namespace fs = std::filesystem;

// For runs that must have equal bits. It is deep enough for two stages on every rank.
Job Exact(const Jobs& jobs, std::string name, const Words& layout) {
  const Shape full = {
      jobs.world_size(), 128, 256, 2, 1000, 1024, std::min(jobs.world_size(), 8) + 1, 3};
  const Words keys = Join((jobs.options().tiny ? full.Tiny() : full).Keys(),
                          {"model.attention_dropout=0.1", "optimizer.clip_norm=0.5",
                           "optimizer.warmup_steps=3", "runtime.poison_slots=true"});
  return {std::move(name), Join(keys, layout), true};
}

Job Baseline(const Jobs& jobs) { return Exact(jobs, "baseline", {"pipeline.schedule=1f1b"}); }

Finding Launcher(Jobs& jobs) {
  const Words keys = Shape{.layers = jobs.world_size()}.Tiny().Keys();
  const fs::path run =
      jobs.TrainOnAll({"launcher", Join(keys, {"runtime.device=cpu", "train.precision=fp32"})});
  if (jobs.is_coordinator()) ReadSteps(run);
  return {.detail = fmt::format("{} ranks train on CPUs over MPI", jobs.world_size())};
}

Finding Devices(Jobs& jobs) {
  if (!jobs.no_gpu().empty()) return {Status::kFailed, jobs.no_gpu()};
  return {.detail = fmt::format("{} GPU(s): {}", jobs.gpus().size(), fmt::join(jobs.gpus(), ", ")),
          .figures = {{"gpus", static_cast<double>(jobs.gpus().size())}}};
}

Finding NoOperationTests() {
  return {Status::kSkipped, "give --operations, or use the bundle of tools/bundle.sh"};
}

Finding Operations(Jobs& jobs) {
  if (jobs.options().operations.empty()) return NoOperationTests();
  std::map<std::string, Words> commands;
  for (const int ordinal : jobs.ordinals()) {
    commands[fmt::format("operations-rank{}-gpu{}", jobs.world().rank(), ordinal)] = {
        "env", fmt::format("TEST_GPU={}", ordinal), jobs.options().operations};
  }
  const std::vector<Ending> endings = jobs.RunAtOnce(commands);
  for (const Ending& ending : endings) ending.Require();
  return {.detail = "on every GPU, " + After(endings[0].output, "[  PASSED  ] ")};
}

Finding Sanitizer(Jobs& jobs) {
  if (!jobs.is_coordinator()) return {};
  if (jobs.options().operations.empty()) return NoOperationTests();
  std::map<std::string, Words> commands;
  for (const std::string tool : {"memcheck", "racecheck", "synccheck"}) {
    // The libraries probe the driver with calls that fail, and their kernels are not ours to check.
    // Even when it is told to pass over those, racecheck has died in a call of cuBLASLt.
    commands[tool] = {"env",
                      "TEST_GPU=0",
                      "TEST_GEMM=own",
                      "compute-sanitizer",
                      "--tool",
                      tool,
                      "--error-exitcode",
                      "1",
                      "--report-api-errors",
                      "no",
                      "--kernel-name",
                      "kns=deeppipe",
                      jobs.options().operations,
                      "--gtest_filter=OperationTest.*"};
  }
  for (const Ending& ending : jobs.RunAtOnce(commands)) {
    if (ending.status == Ending::kNoSuchProgram) {
      return {Status::kSkipped, "compute-sanitizer is not on PATH"};
    }
    if (ending.output.find("Device not supported") != std::string::npos) {
      return {Status::kSkipped, "compute-sanitizer does not support this device"};
    }
    ending.Require();
  }
  return {.detail = "memcheck, racecheck and synccheck find nothing in the operation tests"};
}

Finding Graphs(Jobs& jobs) {
  if (!jobs.is_coordinator()) return {};
  RequireEqualBits(jobs.TrainAlone(Exact(jobs, "no-graphs",
                                         {"pipeline.schedule=1f1b", "runtime.cuda_graphs=false"})),
                   jobs.TrainAlone(Baseline(jobs)));
  return {.detail = "equal bits with graphs on and off"};
}

Finding Layouts(Jobs& jobs) {
  if (!jobs.is_coordinator()) return {};
  for (const Job& job :
       {Exact(jobs, "recompute", {"pipeline.schedule=gpipe", "pipeline.recompute=true"}),
        Exact(jobs, "split", {"pipeline.schedule=zb_v"})}) {
    RequireEqualBits(jobs.TrainAlone(job), jobs.TrainAlone(Baseline(jobs)));
  }
  return {.detail = "equal bits with recomputation, and with two stages and W apart from B"};
}

std::string Where(const Jobs& jobs) {
  return fmt::format("{} ranks on {} GPU(s)", jobs.world_size(), jobs.gpus().size());
}

Finding Pipeline(Jobs& jobs) {
  const std::array runs = {
      jobs.TrainOnAll(
          Exact(jobs, "interleaved", {"pipeline.schedule=interleaved", "pipeline.chunks=2"})),
      jobs.TrainOnAll(Exact(jobs, "zero-bubble", {"pipeline.schedule=zero_bubble"}))};
  if (!jobs.is_coordinator()) return {};
  for (const fs::path& run : runs) RequireEqualBits(run, jobs.TrainAlone(Baseline(jobs)));
  return {.detail = Where(jobs) + " over NCCL have the bits of one, in two schedules"};
}

Finding Replicas(Jobs& jobs) {
  const std::string microbatches = fmt::format("train.microbatches={}", jobs.world_size() + 1);
  const fs::path run = jobs.TrainOnAll(
      Smooth(jobs, "replicas",
             {microbatches, fmt::format("pipeline.data_parallel={}", jobs.world_size())}));
  if (!jobs.is_coordinator()) return {};
  const Differences differences =
      Compare(run, jobs.TrainAlone(Smooth(jobs, "one-replica", {microbatches})));
  return Closeness(Where(jobs) + " as replicas", differences);
}

// What has never passed on a GPU comes first, in case the time runs out. But the parts on all GPUs
// follow those on one, because under a launcher a lost rank ends the whole job.
constexpr Part kParts[] = {{"launcher", 20, Launcher, Kind::kSetUp},
                           {"devices", 0, Devices, Kind::kSetUp},
                           {"operations", 45, Operations},
                           {"graphs", 15, Graphs},
                           {"layouts", 15, Layouts},
                           {"llama", 20, LlamaBlock},
                           {"long", 20, LongAttention},
                           {"grouped", 20, GroupedHeads},
                           {"public", 10, PublicBlock},
                           {"muon", 10, MuonUpdates},
                           {"schemes", 30, Schemes},
                           {"split-head", 20, SplitHead},
                           {"slices", 35, Slices},
                           {"slice-speed", 30, SliceSpeed},
                           {"generation", 25, Generation},
                           {"moving", 20, Moving},
                           {"sanitizer", 60, Sanitizer},
                           {"cpu", 30, AgainstCpu},
                           {"benchmark", 185, Benchmark},
                           {"ceilings", 30, Ceilings, Kind::kTuning},
                           {"kernels", 180, Kernels, Kind::kTuning},
                           {"algorithms", 180, Algorithms, Kind::kTuning},
                           {"step", 60, StepByOperation, Kind::kTuning},
                           {"headline", 420, Headline, Kind::kTuning},
                           {"wide", 420, Wide, Kind::kTuning},
                           {"language", 240, LanguageModel, Kind::kTuning},
                           {"deep", 85, Deep},
                           {"pipeline", 45, Pipeline},
                           {"replicas", 30, Replicas},
                           {"learning", 180, Learning}};

}  // namespace

std::span<const Part> Parts() { return kParts; }

// Under a launcher, a job on all ranks could end the verdict, so each host trains by itself.
void WarmLibraries(Jobs& jobs) {
  constexpr int kSeconds = 60;
  const World& world = jobs.world();
  for (int rank = 0; rank < world.rank(); ++rank) {
    if (world.host(rank) == world.host(world.rank())) return;
  }
  const Shape full = {.layers = jobs.world_size(), .steps = 1};
  const Job job = {fmt::format("warm-up-{}", world.rank()),
                   (jobs.options().tiny ? full.Tiny() : full).Keys()};
  jobs.Allow(kSeconds, /*with_leftover=*/false);
  try {
    world.size() == 1 ? jobs.TrainOnAll(job) : jobs.TrainAlone(job);
  } catch (const std::exception&) {
    // The parts will meet the same fault, and report it.
  }
  jobs.Allow(0, /*with_leftover=*/false);
}

}  // namespace deeppipe::verdict
