#include "launch/verdict/parts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "launch/verdict/runs.h"
#include "launch/verdict/shape.h"
#include "launch/verdict/speed.h"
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

// For runs that may differ by rounding. ReLU's kink, and Adam with its usual epsilon, would magnify
// a last bit's difference.
Job Smooth(const Jobs& jobs, std::string name, const Words& more) {
  const Shape full = {.layers = 2, .tokens = 512};
  const Words keys = Join((jobs.options().tiny ? Shape{.layers = 1}.Tiny() : full).Keys(),
                          {"model.activation=gelu", "optimizer.eps=0.01", "train.precision=fp32"});
  return {std::move(name), Join(keys, more), true};
}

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

Finding AgainstCpu(Jobs& jobs) {
  if (!jobs.is_coordinator()) return {};
  const fs::path cpu = jobs.TrainAlone(Smooth(jobs, "cpu", {"runtime.device=cpu"}));
  const Differences fp32 = Compare(jobs.TrainAlone(Smooth(jobs, "fp32", {})), cpu);
  const Differences bf16 =
      Compare(jobs.TrainAlone(Smooth(jobs, "bf16", {"train.precision=bf16"})), cpu);
  const bool close =
      fp32.loss <= 1e-4 && fp32.worst_tensor <= 1e-4 && bf16.loss <= 1e-2 && bf16.gradient <= 5e-2;
  return {close ? Status::kPassed : Status::kFailed,
          fmt::format("fp32: loss {:.0e} and worst tensor's gradient {:.0e} (limits 1e-4); bf16: "
                      "loss {:.0e} (1e-2) and gradient {:.0e} (5e-2)",
                      fp32.loss, fp32.worst_tensor, bf16.loss, bf16.gradient),
          {{"fp32_loss_error", fp32.loss},
           {"fp32_gradient_error", fp32.worst_tensor},
           {"bf16_loss_error", bf16.loss},
           {"bf16_gradient_error", bf16.gradient}}};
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
  return {
      differences.loss <= 1e-4 && differences.worst_tensor <= 1e-4 ? Status::kPassed
                                                                   : Status::kFailed,
      fmt::format("{} as replicas: loss {:.0e} and worst tensor's gradient {:.0e} (limits 1e-4)",
                  Where(jobs), differences.loss, differences.worst_tensor),
      {{"loss_error", differences.loss}, {"gradient_error", differences.worst_tensor}}};
}

// Those on all GPUs come last, because under a launcher a lost rank ends the whole job.
constexpr Part kParts[] = {{"launcher", 20, Launcher, Kind::kSetUp},
                           {"devices", 0, Devices, Kind::kSetUp},
                           {"operations", 45, Operations},
                           {"cpu", 30, AgainstCpu},
                           {"graphs", 15, Graphs},
                           {"layouts", 15, Layouts},
                           {"sanitizer", 60, Sanitizer},
                           {"benchmark", 185, Benchmark},
                           {"ceilings", 30, Ceilings, Kind::kTuning},
                           {"kernels", 180, Kernels, Kind::kTuning},
                           {"algorithms", 180, Algorithms, Kind::kTuning},
                           {"step", 60, StepByOperation, Kind::kTuning},
                           {"headline", 420, Headline, Kind::kTuning},
                           {"wide", 420, Wide, Kind::kTuning},
                           {"language", 240, LanguageModel, Kind::kTuning},
                           {"pipeline", 45, Pipeline},
                           {"replicas", 30, Replicas},
                           {"deep", 85, Deep}};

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
