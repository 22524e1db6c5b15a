#include "launch/verdict/speed.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

#include "launch/verdict/peers.h"
#include "launch/verdict/runs.h"
#include "launch/verdict/shape.h"
#include "runtime/cuda/peaks.h"

namespace deeppipe::verdict {
namespace {

namespace fs = std::filesystem;

constexpr int kStepTokens = 65536;
constexpr double kSustainedSeconds = 30;

struct Speed {
  double tokens = 0;   // Target tokens a second.
  double slowest = 0;  // The same, of a single step.
  double fastest = 0;
  double teraflops = 0;  // Forwards and backwards. On sentences, of the weights' products alone.
  double step_seconds = 0;
};

// A step's time includes the update of the step before, so the first is left out.
Speed SpeedOf(const fs::path& run, const Shape& shape) {
  std::vector<Step> steps = ReadSteps(run);
  steps.erase(steps.begin());
  Step sum;
  std::vector<double> rates;
  for (const Step& step : steps) {
    sum.source_tokens += step.source_tokens;
    sum.target_tokens += step.target_tokens;
    sum.seconds += step.seconds;
    rates.push_back(step.target_tokens / step.seconds);
  }
  const double hidden = shape.hidden;
  const double layers = shape.layers * (6 * hidden * hidden + 2 * hidden * shape.ffn);
  // Half of a causal attention's scores are needless, and do not count.
  const double llama_layers =
      shape.layers * hidden * (4 * hidden + 3 * shape.ffn + shape.sequence_tokens);
  const double flops = 6 * ((shape.sequence_tokens > 0 ? llama_layers : layers) *
                                (sum.source_tokens + sum.target_tokens) +
                            shape.vocabulary * hidden * sum.target_tokens);
  return {.tokens = sum.target_tokens / sum.seconds,
          .slowest = std::ranges::min(rates),
          .fastest = std::ranges::max(rates),
          .teraflops = flops / sum.seconds / 1e12,
          .step_seconds = sum.seconds / static_cast<double>(steps.size())};
}

Job TimedJob(std::string_view part, const Shape& shape, bool beside = false) {
  return {
      .name = fmt::format("{}-{}x{}{}", part, shape.tokens, shape.steps, beside ? "-beside" : ""),
      .keys = Join(shape.Keys(), {"pipeline.schedule=1f1b", "pipeline.recompute=false"}),
      .beside = beside};
}

std::string GpuOf(const Jobs& jobs, const Job& job) {
  const std::string described = After(jobs.OutputOf(job), "cuda (");
  return described.substr(0, described.find(','));
}

struct Trial {
  Shape shape;
  Speed speed;
};

// Throws Refused if no size of micro-batch fits.
Trial BestSize(Jobs& jobs, std::string_view part, Shape shape, Finding& finding) {
  Trial best;
  for (const int tokens : kMicrobatchSizes) {
    if (tokens < shape.sequence_tokens) continue;
    shape.tokens = tokens;
    shape.microbatches = kStepTokens / tokens;
    shape.steps = 4;
    if (jobs.options().tiny)
      shape = Shape{.layers = 1, .sequence_tokens = shape.sequence_tokens}.Tiny();
    try {
      const Speed speed = SpeedOf(jobs.TrainAlone(TimedJob(part, shape)), shape);
      finding.figures[fmt::format("tokens_per_second_at_{}", shape.tokens)] = speed.tokens;
      if (speed.tokens > best.speed.tokens) best = {shape, speed};
    } catch (const Refused&) {
      if (best.speed.tokens == 0) throw;
      break;
    }
  }
  return best;
}

void Describe(const Trial& trial, const std::string& gpu, Finding& finding) {
  const auto& [shape, speed] = trial;
  const double seconds = speed.step_seconds * (shape.steps - 1);
  finding.detail = fmt::format(
      "{} on one {}, micro-batches of {}: {:.0f} tokens/s ({:.0f} to {:.0f}) over {:.0f} s, {:.0f} "
      "TFLOP/s",
      shape.Name(), gpu, shape.tokens, speed.tokens, speed.slowest, speed.fastest, seconds,
      speed.teraflops);
  finding.figures.insert({{"tokens_per_second", speed.tokens},
                          {"slowest_step_tokens_per_second", speed.slowest},
                          {"fastest_step_tokens_per_second", speed.fastest},
                          {"timed_seconds", seconds},
                          {"teraflops", speed.teraflops}});
  if (const double peak = cuda::NominalFlops(gpu, DType::kBf16); peak > 0) {
    finding.figures["mfu"] = 1e12 * speed.teraflops / peak;
    finding.detail += fmt::format(", {:.1f}% MFU", 100 * finding.figures["mfu"]);
  }
}

// Whatever goes wrong in the other build, our own figures stand.
void WithOtherBuild(const Jobs& jobs, Finding& finding, FunctionRef<void()> compare) {
  if (jobs.options().beside.empty()) return;
  try {
    compare();
  } catch (const std::exception& error) {
    finding.status = Status::kFailed;
    finding.detail += fmt::format("; the other build failed: {}", error.what());
  }
}

Finding TimeTraining(Jobs& jobs, std::string_view part, const Shape& model, bool sustained) {
  if (!jobs.is_coordinator()) return {};
  Finding finding;
  Trial best;
  try {
    best = BestSize(jobs, part, model, finding);
  } catch (const Refused& refusal) {
    return {Status::kSkipped, refusal.what()};
  }
  Shape& shape = best.shape;
  if (sustained) {
    const double steps = std::ceil(kSustainedSeconds / best.speed.step_seconds);
    shape.steps = 2 + (jobs.options().tiny ? 1 : static_cast<int>(steps));
    best.speed = SpeedOf(jobs.TrainAlone(TimedJob(part, shape)), shape);
  }
  Describe(best, GpuOf(jobs, TimedJob(part, shape)), finding);
  WithOtherBuild(jobs, finding, [&] {
    const Speed other = SpeedOf(jobs.TrainAlone(TimedJob(part, shape, /*beside=*/true)), shape);
    finding.figures["beside_tokens_per_second"] = other.tokens;
    finding.detail += fmt::format("; {:.3f}x the other build", best.speed.tokens / other.tokens);
  });
  AddPeers(jobs, part, shape, best.speed.tokens, finding);
  return finding;
}

// From the table of `train --time_operations`.
std::map<std::string, double> SecondsByOperation(Jobs& jobs, const Shape& shape, bool beside) {
  Job job = TimedJob("step", shape, beside);
  job.keys.emplace_back("--time_operations");
  jobs.TrainAlone(job);
  const std::string& output = jobs.OutputOf(job);
  std::istringstream lines(output.substr(output.find("Of ceiling")));
  std::map<std::string, double> seconds;
  for (std::string line; std::getline(lines, line);) {
    std::string name;
    int64_t calls = 0;
    double taken = 0;
    if (std::istringstream(line) >> name >> calls >> taken) seconds[name] = taken;
  }
  return seconds;
}

}  // namespace

Finding Benchmark(Jobs& jobs) { return TimeTraining(jobs, "benchmark", kHeadlineShape, false); }
Finding Headline(Jobs& jobs) { return TimeTraining(jobs, "headline", kHeadlineShape, true); }
Finding Wide(Jobs& jobs) { return TimeTraining(jobs, "wide", kWideShape, true); }

Finding LanguageModel(Jobs& jobs) {
  if (!jobs.is_coordinator()) return {};
  Finding finding;
  for (const int length : kSequenceLengths) {
    Shape shape = kLanguageShape;
    shape.sequence_tokens = length;
    const std::string part = fmt::format("language-{}", length);
    Finding own;
    try {
      const Trial best = BestSize(jobs, part, shape, own);
      Describe(best, GpuOf(jobs, TimedJob(part, best.shape)), own);
    } catch (const Refused& refusal) {
      if (finding.figures.empty()) return {Status::kSkipped, refusal.what()};
      own.detail = refusal.what();
    }
    finding.detail += (finding.detail.empty() ? "" : "; ") + own.detail;
    for (const auto& [name, value] : own.figures)
      finding.figures[fmt::format("length_{}_{}", length, name)] = value;
  }
  return finding;
}

Finding StepByOperation(Jobs& jobs) {
  Shape shape = {.layers = 24, .tokens = 8192, .microbatches = 8, .steps = 11};
  if (jobs.options().tiny) shape = Shape{.layers = 1}.Tiny();
  Finding finding = {
      .detail = fmt::format("{} steps of {}, without graphs", shape.steps - 1, shape.Name())};
  for (const auto& [name, seconds] : SecondsByOperation(jobs, shape, /*beside=*/false)) {
    finding.table.push_back({{"operation", name}, {"seconds", seconds}});
  }
  WithOtherBuild(jobs, finding, [&] {
    std::map<std::string, double> other = SecondsByOperation(jobs, shape, /*beside=*/true);
    for (Measurement& line : finding.table) line["beside_seconds"] = other[line["operation"]];
  });
  return finding;
}

Finding Deep(Jobs& jobs) {
  const int ranks = jobs.pipeline_size();
  Shape shape = {.layers = 500, .tokens = 2048, .microbatches = 4 * ranks, .steps = 4};
  if (jobs.options().tiny) shape = Shape{.layers = ranks}.Tiny();
  const Job job = {"deep", Join(shape.Keys(), {"optimizer.lr=0.0001"})};
  fs::path run;
  try {
    run = jobs.TrainInPipeline(job);
  } catch (const Refused& refusal) {
    return {Status::kSkipped, refusal.what()};
  }
  if (!jobs.is_coordinator()) return {};
  const std::vector<Step> steps = ReadSteps(run);
  const Speed speed = SpeedOf(run, shape);
  return {.detail =
              fmt::format("{} on {} rank(s): loss {:.3f} to {:.3f}, {:.0f} tokens/s", shape.Name(),
                          ranks, steps.front().loss, steps.back().loss, speed.tokens),
          .figures = {{"tokens_per_second", speed.tokens}, {"teraflops", speed.teraflops}}};
}

Finding SliceSpeed(Jobs& jobs) {
  constexpr int kWindow = 16384;
  constexpr int kWindows = 2;
  if (!jobs.is_coordinator()) return {};
  Shape shape = kLanguageShape;
  shape.layers = jobs.options().tiny ? 1 : 8;
  shape.steps = 4;
  shape.sequence_tokens = kWindow;
  if (jobs.options().tiny) shape = shape.Tiny();
  Finding finding;
  double whole = 0;
  for (const int slices : jobs.options().tiny ? std::vector{1, 4} : std::vector{1, 4, 8, 16}) {
    shape.tokens = shape.sequence_tokens / slices;
    shape.microbatches = kWindows * slices;
    const double speed = SpeedOf(jobs.TrainAlone(TimedJob("slice-speed", shape)), shape).tokens;
    finding.figures[fmt::format("tokens_per_second_at_{}", shape.tokens)] = speed;
    if (slices == 1) whole = speed;
    finding.detail += slices == 1
                          ? fmt::format("{}: {:.0f} tokens/s whole", shape.Name(), speed)
                          : fmt::format(", {:.2f}x in slices of {}", speed / whole, shape.tokens);
  }
  return finding;
}

}  // namespace deeppipe::verdict
