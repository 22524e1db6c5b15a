#include "study/sweep/point_runner.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/planning/costs.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/plan_file.h"
#include "parallel/simulate/step_cost.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "study/forecast/forecast_report.h"
#include "study/sweep/run_metrics.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kMaxDrawnTasks = 8000;

int DevicesOf(const Point& point, int ranks) {
  return static_cast<int>(std::min<int64_t>(
      int64_t{ranks} * point.config_used().pipeline().data_parallel(), kMaxWorldSize + 1));
}

void AddTask(int rank, proto::Action::Kind kind, Span span, proto::StepFigures& figures) {
  proto::TimedTask& task = *figures.add_tasks();
  task.set_rank(rank);
  task.set_kind(kind);
  task.set_start(static_cast<float>(span.start));
  task.set_end(static_cast<float>(span.end));
}

double RecomputeSeconds(const Forecast& forecast) {
  const proto::Plan& plan = forecast.plan;
  const auto backward = [&](bool recompute) {
    Layout layout = LayoutOf(plan);
    layout.recompute = recompute;
    double seconds = 0;
    for (const StageCost& stage : MakePipeline(forecast.chain, forecast.machines, layout, 1).stages)
      seconds += stage.backward;
    return seconds * plan.microbatches() / plan.ranks_size();
  };
  return plan.recompute() ? backward(true) - backward(false) : 0;
}

proto::StepFigures FiguresOf(const Forecast& forecast) {
  const proto::Plan& plan = forecast.plan;
  proto::StepFigures figures;
  figures.set_step_seconds(forecast.time.step_seconds());
  figures.set_tokens_per_second(forecast.tokens_per_second);
  figures.set_bubble(forecast.bubble());
  figures.set_peak_bytes(std::ranges::max(forecast.memory, {}, &RankMemory::total).total());
  figures.set_fill_and_drain(forecast.time.fill_and_drain);
  figures.set_imbalance(forecast.time.imbalance);
  figures.set_links(forecast.time.links);
  figures.set_jitter(forecast.jitter);
  figures.set_mfu(forecast.mfu);
  figures.set_efficiency(forecast.efficiency);
  figures.set_floor_seconds(forecast.time.floor_seconds);
  figures.set_bubble_seconds(forecast.bubble() * forecast.time.pipeline_seconds);
  figures.set_recompute_seconds(RecomputeSeconds(forecast));
  figures.set_arithmetic_seconds(forecast.time.pipeline_seconds - figures.bubble_seconds() -
                                 figures.recompute_seconds());
  if (3 * plan.stages_size() * plan.microbatches() > kMaxDrawnTasks) return figures;
  const Timeline timeline = TimeStep(forecast.chain, forecast.machines, plan).timeline;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    for (int position = 0; position < plan.ranks(rank).actions_size(); ++position) {
      const proto::Action& action = plan.ranks(rank).actions(position);
      if (!IsTransfer(action)) AddTask(rank, action.kind(), timeline[rank][position], figures);
    }
  }
  return figures;
}

void ReadTasks(const fs::path& trace, proto::StepFigures& figures) {
  const json contents = json::parse(std::ifstream(trace));
  for (const json& event : contents.at("traceEvents")) {
    proto::Action::Kind kind = {};
    if (!proto::Action::Kind_Parse(event.value("cat", ""), &kind)) continue;
    const double start = event.at("ts").get<double>() / 1e6;
    AddTask(event.at("tid").get<int>() - 1, kind,
            {start, start + event.at("dur").get<double>() / 1e6}, figures);
  }
}

}  // namespace

bool PointRunner::CanMeasure(const SweepPoints& swept, const Point& point, int ranks) const {
  return !swept.cluster && swept.sweep.measure() && !swept.sweep.train() &&
         DevicesOf(point, ranks) <= launcher_.Capacity(point.config.runtime());
}

bool PointRunner::IsDone(const SweepPoints& swept, const Point& point) const {
  return point.result && (!point.result->has_simulated() || point.result->has_measured() ||
                          !CanMeasure(swept, point, point.result->ranks()));
}

fs::path PointRunner::WorkFolder(const Point& point) const {
  return folder_.RunOf(point.key) / "work";
}

void PointRunner::Launch(const Point& point, int world_size,
                         std::vector<std::string> arguments) const {
  const fs::path work = WorkFolder(point);
  fs::create_directories(work);
  WriteFile(work / "config.txtpb", ToText(point.config_used()));
  arguments.push_back("--config=" + (work / "config.txtpb").string());
  arguments.push_back("--data=" + study_.data());
  const ProcessResult result = launcher_.Run(world_size, arguments, work / "log");
  RequireSuccess(arguments[0], result, work / "log");
}

// Points that differ only in their schedule or micro-batches share a profile.
proto::Cluster PointRunner::Profile(const Point& point, int devices) const {
  const proto::Config& config = point.config;
  const int world_size = std::min(devices, launcher_.Capacity(config.runtime()));
  const std::string key =
      KeyOf(fmt::format("{}{}{} {} {} {} {} {}", ToText(config.model()), ToText(config.runtime()),
                        config.train().precision(), config.train().microbatch_tokens(),
                        config.train().sequence_tokens(), config.pipeline().data_parallel(),
                        world_size, study_.data()));
  const fs::path file = folder_.path() / "profiles" / (key + ".txtpb");
  if (!fs::exists(file)) {
    const fs::path fresh = WorkFolder(point) / "cluster.txtpb";
    Launch(point, world_size,
           {"profile", "--out=" + fresh.string(),
            fmt::format("--seconds={}", study_.profile_seconds())});
    fs::create_directories(file.parent_path());
    fs::rename(fresh, file);
  }
  return ReadCluster(file);
}

Forecast PointRunner::Simulate(const SweepPoints& swept, const Point& point, int ranks) const {
  const int devices = DevicesOf(point, ranks);
  if (!swept.sweep.best_split()) CheckLayout(point.config, devices);
  const proto::Cluster cluster = swept.cluster ? *swept.cluster : Profile(point, devices);
  Workload workload = MeasureWorkload(DescribeInput(point.config, study_.data(), OnGpu(cluster)));
  if (swept.sweep.best_split()) {
    const ForecastRequest request = {workload, cluster, devices};
    double seconds = std::numeric_limits<double>::infinity();
    try {
      CheckLayout(point.config, devices);
      seconds = MakeForecast(request).time.step_seconds();
    } catch (const UserError&) {
      // Another split may suit.
    }
    if (const std::optional<Split> split = FindFasterSplit(request, seconds, /*sizes=*/true)) {
      workload = MeasureWorkload(DescribeInput(split->config, study_.data(), OnGpu(cluster)));
    }
    CheckLayout(workload.config, devices);
  }
  return MakeForecast({workload, cluster, devices});
}

Forecast PointRunner::SimulateOnFewestRanks(const SweepPoints& swept, const Point& point) const {
  for (int ranks = 1;; ranks *= 2) {
    try {
      return Simulate(swept, point, ranks);
    } catch (const OutOfMemory& too_large) {
      try {
        CheckLayout(point.config, DevicesOf(point, 2 * ranks));
      } catch (const UserError&) {
        throw too_large;
      }
    }
  }
}

// The run is given the very plan that was simulated.
proto::StepFigures PointRunner::Measure(const Point& point, const Forecast& forecast) const {
  const fs::path work = WorkFolder(point);
  fs::create_directories(work);
  WriteFile(work / "plan.txtpb", PlanFileText(forecast.plan));
  Launch(point, DevicesOf(point, forecast.machines.ranks),
         {"train", "--out=" + (work / "run").string(), "--trace=" + (work / "trace.json").string(),
          "pipeline.plan=" + (work / "plan.txtpb").string()});
  proto::StepFigures figures = ReadRunMetrics(work / "run", study_.warmup_steps()).measured();
  if (!point.result->simulated().tasks().empty()) ReadTasks(work / "trace.json", figures);
  return figures;
}

void PointRunner::Run(const SweepPoints& swept, Point& point) const {
  fs::remove_all(WorkFolder(point));
  point.result.reset();
  proto::PointResult result;
  result.set_format_version(result.format_version());
  result.set_ranks(point.ranks);
  std::optional<Forecast> forecast;
  try {
    forecast =
        point.ranks > 0 ? Simulate(swept, point, point.ranks) : SimulateOnFewestRanks(swept, point);
    const proto::Plan& plan = forecast->plan;
    result.set_ranks(plan.ranks_size());
    result.set_layout(fmt::format("{}, {} stages{}", plan.schedule(), plan.stages_size(),
                                  plan.recompute() ? ", recomputing" : ""));
    result.set_chunks(static_cast<int>(CeilDiv(plan.stages_size(), plan.ranks_size())));
    result.set_recompute(plan.recompute());
    result.set_replicas(plan.replicas());
    result.set_microbatches(forecast->microbatches);
    result.set_microbatch_tokens(forecast->spec.capacity);
    result.set_limit(LimitOf(*forecast).name);
    result.set_flops_per_token(forecast->flops_per_token);
    if (swept.sweep.train() && forecast->steps) result.set_run_steps(*forecast->steps);
    *result.mutable_simulated() = FiguresOf(*forecast);
  } catch (const UserError& error) {
    result.set_fits(dynamic_cast<const OutOfMemory*>(&error) == nullptr);
    result.set_note(error.what());
  }
  point.result = result;
  if (forecast && CanMeasure(swept, point, result.ranks())) {
    proto::StepFigures measured = Measure(point, *forecast);
    *point.result->mutable_measured() = std::move(measured);
  }
  fs::remove_all(WorkFolder(point));
}

}  // namespace deeppipe
