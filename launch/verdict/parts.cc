#include "launch/verdict/parts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "launch/verdict/runs.h"

namespace deeppipe::verdict {
namespace {

namespace fs = std::filesystem;

constexpr int kPeerIsMissing = 77;

struct Shape {
  int layers = 0;  // In each stack.
  int hidden = 512;
  int ffn = 2048;
  int heads = 8;
  int vocabulary = 8000;
  int tokens = 1024;
  int microbatches = 2;
  int steps = 2;

  Words Keys() const {
    return {fmt::format("model.encoder_layers={}", layers),
            fmt::format("model.decoder_layers={}", layers),
            fmt::format("model.hidden={}", hidden),
            fmt::format("model.ffn={}", ffn),
            fmt::format("model.heads={}", heads),
            fmt::format("model.vocab_size={}", vocabulary),
            fmt::format("train.microbatch_tokens={}", tokens),
            fmt::format("train.microbatches={}", microbatches),
            fmt::format("train.steps={}", steps),
            "runtime.device=cuda",
            "train.precision=bf16"};
  }

  std::string Name() const {
    return fmt::format("{0}+{0} at {1}/{2}/{3}", layers, hidden, ffn, heads);
  }

  // Of the weights' products alone, forwards and backwards.
  double Flops(const Step& step) const {
    const double square = static_cast<double>(hidden) * hidden;
    const double per_layer = 6 * square + 2.0 * hidden * ffn;
    return 6 * (layers * per_layer * (step.source_tokens + step.target_tokens) +
                static_cast<double>(vocabulary) * hidden * step.target_tokens);
  }
};

Shape Tiny(Shape shape) {
  return {shape.layers, 8, 16, 1, 24, 24, shape.microbatches, std::min(shape.steps, 2)};
}

// For runs that must have equal bits. It is deep enough for two stages on every rank.
Job Exact(const Jobs& jobs, std::string name, const Words& layout) {
  const Shape full = {
      jobs.world_size(), 128, 256, 2, 1000, 1024, std::min(jobs.world_size(), 8) + 1, 3};
  const Words keys = Join((jobs.options().tiny ? Tiny(full) : full).Keys(),
                          {"model.attention_dropout=0.1", "optimizer.clip_norm=0.5",
                           "optimizer.warmup_steps=3", "runtime.poison_slots=true"});
  return {std::move(name), Join(keys, layout), true};
}

Job Baseline(const Jobs& jobs) { return Exact(jobs, "baseline", {"pipeline.schedule=1f1b"}); }

// For runs that may differ by rounding. ReLU's kink, and Adam with its usual epsilon, would magnify
// a last bit's difference.
Job Smooth(const Jobs& jobs, std::string name, const Words& more) {
  const Shape full = {.layers = 2, .tokens = 512};
  const Words keys = Join((jobs.options().tiny ? Tiny({.layers = 1}) : full).Keys(),
                          {"model.activation=gelu", "optimizer.eps=0.01", "train.precision=fp32"});
  return {std::move(name), Join(keys, more), true};
}

bool IsCoordinator(const Jobs& jobs) { return jobs.world().is_coordinator(); }

// The rest of the first line that has `marker`.
std::string After(const std::string& text, std::string_view marker) {
  const size_t found = text.find(marker);
  if (found == std::string::npos) return "";
  const size_t first = found + marker.size();
  return text.substr(first, text.find('\n', first) - first);
}

Finding Launcher(Jobs& jobs) {
  const Words keys = Tiny({.layers = jobs.world_size()}).Keys();
  const fs::path run =
      jobs.TrainOnAll({"launcher", Join(keys, {"runtime.device=cpu", "train.precision=fp32"})});
  if (IsCoordinator(jobs)) ReadSteps(run);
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
  if (!IsCoordinator(jobs)) return {};
  if (jobs.options().operations.empty()) return NoOperationTests();
  std::map<std::string, Words> commands;
  for (const std::string tool : {"memcheck", "racecheck", "synccheck"}) {
    // The libraries probe the driver with calls that fail, and their kernels are not ours to check.
    commands[tool] = {"env",
                      "TEST_GPU=0",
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
  if (!IsCoordinator(jobs)) return {};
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
  if (!IsCoordinator(jobs)) return {};
  RequireEqualBits(jobs.TrainAlone(Exact(jobs, "no-graphs",
                                         {"pipeline.schedule=1f1b", "runtime.cuda_graphs=false"})),
                   jobs.TrainAlone(Baseline(jobs)));
  return {.detail = "equal bits with graphs on and off"};
}

Finding Layouts(Jobs& jobs) {
  if (!IsCoordinator(jobs)) return {};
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
  if (!IsCoordinator(jobs)) return {};
  for (const fs::path& run : runs) RequireEqualBits(run, jobs.TrainAlone(Baseline(jobs)));
  return {.detail = Where(jobs) + " over NCCL have the bits of one, in two schedules"};
}

Finding Replicas(Jobs& jobs) {
  const std::string microbatches = fmt::format("train.microbatches={}", jobs.world_size() + 1);
  const fs::path run = jobs.TrainOnAll(
      Smooth(jobs, "replicas",
             {microbatches, fmt::format("pipeline.data_parallel={}", jobs.world_size())}));
  if (!IsCoordinator(jobs)) return {};
  const Differences differences =
      Compare(run, jobs.TrainAlone(Smooth(jobs, "one-replica", {microbatches})));
  return {
      differences.loss <= 1e-4 && differences.worst_tensor <= 1e-4 ? Status::kPassed
                                                                   : Status::kFailed,
      fmt::format("{} as replicas: loss {:.0e} and worst tensor's gradient {:.0e} (limits 1e-4)",
                  Where(jobs), differences.loss, differences.worst_tensor),
      {{"loss_error", differences.loss}, {"gradient_error", differences.worst_tensor}}};
}

struct Speed {
  double tokens = 0;  // Target tokens a second.
  double teraflops = 0;
};

// A step's time includes the update of the step before, so the first is left out.
Speed SpeedOf(const fs::path& run, const Shape& shape) {
  const std::vector<Step> steps = ReadSteps(run);
  Step sum;
  for (const Step& step : std::span(steps).subspan(1)) {
    sum.source_tokens += step.source_tokens;
    sum.target_tokens += step.target_tokens;
    sum.seconds += step.seconds;
  }
  return {sum.target_tokens / sum.seconds, shape.Flops(sum) / sum.seconds / 1e12};
}

// NVIDIA's dense bf16 figure, or 0 if we do not know it.
double PeakTeraflops(const std::string& gpu) {
  constexpr std::array<std::pair<std::string_view, double>, 6> kPeaks = {{{"H100 PCIe", 756},
                                                                          {"H100 NVL", 835},
                                                                          {"H200 NVL", 835},
                                                                          {"H100", 989},
                                                                          {"H200", 989},
                                                                          {"A100", 312}}};
  for (const auto& [name, peak] : kPeaks) {
    if (gpu.find(name) != std::string::npos) return peak;
  }
  return 0;
}

void AddPeer(const Jobs& jobs, const Shape& shape, double our_tokens, Finding& finding) {
  if (jobs.options().peer.empty()) {
    finding.detail += "; no torchscale without --peer";
    return;
  }
  const Ending ending =
      jobs.Run("torchscale", {"python3", jobs.options().peer, std::to_string(shape.layers),
                              std::to_string(shape.hidden), std::to_string(shape.ffn),
                              std::to_string(shape.heads)});
  if (ending.status == kPeerIsMissing || ending.status == Ending::kNoSuchProgram) {
    finding.detail += "; no torchscale: see " + ending.log.string();
    return;
  }
  if (ending.status != 0) {
    finding.status = Status::kFailed;
    finding.detail += "; torchscale failed or ran out of time: see " + ending.log.string();
    return;
  }
  const double tokens = std::stod(After(ending.output, "best target tokens/s: "));
  finding.figures["torchscale_tokens_per_second"] = tokens;
  finding.figures["ratio"] = our_tokens / tokens;
  finding.detail += fmt::format("; {:.2f}x torchscale's {:.0f}", our_tokens / tokens, tokens);
}

// The largest micro-batch is not always the fastest: a smaller one stays in the L2 cache.
Finding Benchmark(Jobs& jobs) {
  if (!IsCoordinator(jobs)) return {};
  constexpr int kStepTokens = 65536;
  Finding finding = {Status::kSkipped};
  Shape shape;
  Speed best;
  for (const int tokens : {4096, 8192, 16384}) {
    shape = {.layers = 100, .tokens = tokens, .microbatches = kStepTokens / tokens, .steps = 4};
    if (jobs.options().tiny) shape = Tiny({.layers = 1});
    const Job job = {fmt::format("benchmark-{}", shape.tokens),
                     Join(shape.Keys(), {"pipeline.schedule=1f1b", "pipeline.recompute=false"})};
    Speed speed;
    try {
      speed = SpeedOf(jobs.TrainAlone(job), shape);
    } catch (const Refused& refusal) {
      if (best.tokens == 0) return {Status::kSkipped, refusal.what()};
      break;
    }
    finding.figures[fmt::format("tokens_per_second_at_{}", shape.tokens)] = speed.tokens;
    if (speed.tokens <= best.tokens) continue;
    best = speed;
    const std::string described = After(jobs.OutputOf(job), "cuda (");
    const std::string gpu = described.substr(0, described.find(','));
    finding.status = Status::kPassed;
    finding.detail =
        fmt::format("{} on one {}, micro-batches of {}: {:.0f} tokens/s, {:.0f} TFLOP/s",
                    shape.Name(), gpu, shape.tokens, best.tokens, best.teraflops);
    finding.figures["tokens_per_second"] = best.tokens;
    finding.figures["teraflops"] = best.teraflops;
    if (const double peak = PeakTeraflops(gpu); peak > 0) {
      finding.figures["mfu"] = best.teraflops / peak;
      finding.detail += fmt::format(", {:.1f}% MFU", 100 * best.teraflops / peak);
    }
  }
  AddPeer(jobs, shape, best.tokens, finding);
  return finding;
}

Finding Deep(Jobs& jobs) {
  const bool alone = jobs.world().size() == 1 && jobs.gpus().size() == 1;
  const int ranks = alone ? 1 : jobs.world_size();
  Shape shape = {.layers = 500, .tokens = 2048, .microbatches = 4 * ranks, .steps = 4};
  if (jobs.options().tiny) shape = Tiny({.layers = ranks});
  const Job job = {"deep", Join(shape.Keys(), {"optimizer.lr=0.0001"})};
  fs::path run;
  try {
    run = alone ? jobs.TrainAlone(job) : jobs.TrainOnAll(job);
  } catch (const Refused& refusal) {
    return {Status::kSkipped, refusal.what()};
  }
  if (!IsCoordinator(jobs)) return {};
  const std::vector<Step> steps = ReadSteps(run);
  const Speed speed = SpeedOf(run, shape);
  return {.detail =
              fmt::format("{} on {} rank(s): loss {:.3f} to {:.3f}, {:.0f} tokens/s", shape.Name(),
                          ranks, steps.front().loss, steps.back().loss, speed.tokens),
          .figures = {{"tokens_per_second", speed.tokens}, {"teraflops", speed.teraflops}}};
}

// Those on all GPUs come last, because under a launcher a lost rank ends the whole job.
constexpr std::array<Part, 11> kParts = {{{"launcher", 20, Launcher, false},
                                          {"devices", 0, Devices, false},
                                          {"operations", 45, Operations},
                                          {"cpu", 30, AgainstCpu},
                                          {"graphs", 15, Graphs},
                                          {"layouts", 15, Layouts},
                                          {"sanitizer", 60, Sanitizer},
                                          {"benchmark", 125, Benchmark},
                                          {"pipeline", 45, Pipeline},
                                          {"replicas", 30, Replicas},
                                          {"deep", 85, Deep}}};

}  // namespace

std::span<const Part> Parts() { return kParts; }

}  // namespace deeppipe::verdict
