// `deeppipe plan`: will it fit, and how fast?
#include <fmt/format.h>

#include <limits>

#include "engine/device.h"
#include "engine/input.h"
#include "engine/planning/costs.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "launch/output_file.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/plan_file.h"
#include "parallel/simulate/trace.h"
#include "runtime/io/files.h"
#include "runtime/io/ticker.h"
#include "study/forecast/forecast_report.h"
#include "study/forecast/profiler.h"
#include "study/forecast/submission.h"
#include "train/idle_keys.h"

DECLARE_string(cluster);
DECLARE_string(trace);

namespace deeppipe {
namespace {

Forecast ForecastOrAdvise(const ForecastRequest& request) {
  try {
    return MakeForecast(request);
  } catch (const OutOfMemory& error) {
    const std::optional<Split> other =
        FindFasterSplit(request, std::numeric_limits<double>::infinity(), /*sizes=*/true);
    if (!other) throw;
    throw UserError("{}. It also fits these ranks with {}", error.what(),
                    other->KeysBeside(request.workload.config));
  }
}

void Report(const ForecastRequest& request, std::span<const std::string> overrides) {
  // A smaller gain is within the forecast's own error.
  constexpr double kWorthwhile = 0.98;
  std::optional<Ticker> ticker(std::in_place, "planning the job as you gave it");
  const Forecast forecast = ForecastOrAdvise(request);
  ticker.emplace("looking for a faster way to use these ranks");
  const double seconds = forecast.time.step_seconds();
  Advice advice = {.faster = FindFasterSplit(request, kWorthwhile * seconds, /*sizes=*/true)};
  if (FLAGS_json) advice.faster_by_replicas = FindFasterSplit(request, seconds, /*sizes=*/false);
  ticker.reset();
  advice.sbatch =
      SbatchLine(request, {FLAGS_config, FLAGS_data, FLAGS_cluster, overrides}, advice.faster);
  if (!FLAGS_out.empty()) WriteFile(FLAGS_out, PlanFileText(forecast.plan));
  if (!FLAGS_trace.empty()) {
    WriteTrace(FLAGS_trace, forecast.plan,
               std::array{PredictedStep(forecast.chain, forecast.machines, forecast.plan)});
  }
  fmt::print("{}", (FLAGS_json ? ForecastJson : ForecastText)(request, forecast, advice));
}

int Plan(const Invocation& invocation) {
  constexpr double kMeasuringSeconds = 2.5;
  World& world = invocation.world;
  proto::Config keys;
  proto::Cluster cluster;
  world.Together(
      [&] {
        keys = ReadConfig(FLAGS_config, invocation.overrides);
        if (!FLAGS_cluster.empty()) cluster = ReadCluster(FLAGS_cluster);
      },
      "the config to be read");
  const bool on_gpu = FLAGS_cluster.empty() ? RunsOnGpus(world, keys.runtime()) : OnGpu(cluster);
  Workload workload;
  world.Together(
      [&] {
        Input input = DescribeInput(keys, FLAGS_data, on_gpu);
        CheckLayout(input.config, FLAGS_ranks);
        RefuseIdleArguments(input, ReadConfig("", invocation.overrides), /*only_plans=*/true);
        workload = MeasureWorkload(std::move(input));
        if (!world.is_coordinator()) return;
        CheckOutputFile(FLAGS_out, "--out", kPlanFileMark, {FLAGS_config, FLAGS_cluster});
        CheckOutputFile(FLAGS_trace, "--trace", TraceMarkOf(FLAGS_trace),
                        {FLAGS_config, FLAGS_cluster, workload.config.pipeline().plan()});
      },
      "the corpus to be read");
  if (FLAGS_cluster.empty()) {
    Profiler profiler(world, workload.config.runtime());
    profiler.AddSample(workload, FLAGS_ranks, kMeasuringSeconds);
    cluster = profiler.cluster();
  }
  const Steering steering =
      FLAGS_cluster.empty() ? Steering::kByTypicalCosts : Steering::kByCluster;
  world.Together(
      [&] {
        if (world.is_coordinator())
          Report({workload, cluster, FLAGS_ranks, steering}, invocation.overrides);
      },
      "the plan");
  return 0;
}

const CommandRegistration kPlan({
    .name = "plan",
    .summary = "Say whether a job will fit and how fast it will run, without building it.",
    .example = "deeppipe plan --ranks=32 --cluster=examples/clusters/h100.txtpb \\\n"
               "      model.encoder_layers=500 model.decoder_layers=500 train.microbatches=64",
    .flags = {{"config", "FILE.txtpb", "Config keys; key=value arguments override them."},
              {"data", "DATA", "The corpus, for its vocabulary and sentence lengths."},
              {"ranks", "N", "The job's ranks, over all replicas.", true},
              {"cluster", "FILE.txtpb", "The machines. Without it, this one is measured."},
              {"json", "", "Print JSON."},
              {"out", "PLAN.txtpb", "Write the plan, to edit or to use as pipeline.plan."},
              {"trace", "FILE",
               "Write the predicted timeline: a picture if FILE is .svg, else JSON."}},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = Plan,
});

}  // namespace
}  // namespace deeppipe
