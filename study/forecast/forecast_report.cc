#include "study/forecast/forecast_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/planning/costs.h"
#include "model/config.h"
#include "model/description.h"
#include "parallel/simulate/order_timing.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

constexpr double kHour = 3600;
constexpr double kDay = 24 * kHour;

double PeakInFlight(const proto::Plan& plan) {
  return 1.0 * PeakChunks(OrderOf(plan)) * plan.ranks_size() / plan.stages_size();
}

std::string Percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

// What a rank holds. Ranks that are equal in this share a row.
struct Holding {
  bool embedding = false;
  int layers = 0;
  int slices = 0;
  int stages = 0;

  bool operator==(const Holding&) const = default;
};

std::string Describe(const Holding& held, int all_slices) {
  std::vector<std::string> parts;
  if (held.embedding) parts.emplace_back("embedding");
  if (held.layers > 0) parts.push_back(fmt::format("{} layer(s)", held.layers));
  if (held.slices == all_slices) {
    parts.emplace_back("head");
  } else if (held.slices > 0) {
    parts.push_back(fmt::format("{}/{} of the head", held.slices, all_slices));
  }
  return fmt::format("{}, in {} stage(s)", fmt::join(parts, " + "), held.stages);
}

// "0-3,7", or with a count if that would be long.
std::string ListRanks(const std::vector<int>& ranks) {
  constexpr size_t kWidth = 16;
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  const std::string list = fmt::format("{}", fmt::join(runs, ","));
  return list.size() <= kWidth ? list
                               : fmt::format("{} of {}-{}", ranks.size(), ranks[0], ranks.back());
}

std::string MemoryTable(const Forecast& forecast) {
  const proto::Plan& plan = forecast.plan;
  const std::vector<int> layers = LayersOf(plan);
  std::vector<Holding> holdings(plan.ranks_size());
  holdings[plan.stages(0).rank()].embedding = true;
  for (int stage = 0; stage < plan.stages_size(); ++stage) {
    Holding& held = holdings[plan.stages(stage).rank()];
    held.layers += layers[stage];
    held.slices += plan.stages(stage).head_slices();
    ++held.stages;
  }
  std::vector<std::vector<int>> rows;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const auto same =
        std::ranges::find(rows, holdings[rank], [&](auto& row) { return holdings[row[0]]; });
    (same == rows.end() ? rows.emplace_back() : *same).push_back(rank);
  }
  constexpr const char* kRow = "{:<16} {:>10} {:>11} {:>10} {:>10} {:>10} {:>10}  {}\n";
  const bool has_graphs = forecast.memory.front().graphs + forecast.memory.back().graphs > 0;
  std::string text = fmt::format(kRow, "ranks", "state", "activations", "messages", "overhead",
                                 has_graphs ? "graphs" : "checkpoint", "peak", "each holds");
  for (const std::vector<int>& ranks : rows) {
    const int rank = std::ranges::max(ranks, {}, [&](int one) { return forecast.PeakBytes(one); });
    const RankMemory& memory = forecast.memory[rank];
    const auto cell = [](int64_t bytes) { return bytes > 0 ? FormatBytes(bytes) : "-"; };
    text += fmt::format(
        kRow, ListRanks(ranks), cell(memory.state), cell(memory.activations), cell(memory.messages),
        cell(memory.overhead), cell(memory.graphs + forecast.snapshot_bytes[rank]),
        cell(forecast.PeakBytes(rank)), Describe(holdings[rank], forecast.spec.slices()));
  }
  return text;
}

std::string FormatDuration(double seconds) {
  if (seconds < 120) return FormatSeconds(seconds);
  if (seconds < 2 * kHour) return fmt::format("{:.0f} minutes", seconds / 60);
  return seconds < kDay ? fmt::format("{:.1f} hours", seconds / kHour)
                        : fmt::format("{:.1f} days", seconds / kDay);
}

double DeviceHours(const ForecastRequest& request, const Forecast& forecast, double steps) {
  return steps * forecast.time.step_seconds() / kHour * request.world_size *
         forecast.allotment.threads;
}

std::string DescribeRun(const ForecastRequest& request, const Forecast& forecast) {
  constexpr double kSomeSteps = 100'000;
  const double steps = forecast.steps.value_or(kSomeSteps);
  const double hours = DeviceHours(request, forecast, steps);
  return fmt::format("{:.0f} steps take {} and {:.{}f} {}-hours{}", steps,
                     FormatDuration(steps * forecast.time.step_seconds()), hours,
                     hours < 10 ? 2 : 0, OnGpu(request.cluster) ? "GPU" : "core",
                     forecast.steps ? "" : "; give --data to count the steps of train.epochs");
}

std::string DescribeSequences(const Workload& workload) {
  const proto::Sequences& sequences = workload.packing.sequences;
  const char* origin =
      AssumesLength(workload.config, workload.corpus) ? "from train.sequence_tokens"
      : workload.corpus.synthetic() ? "assumed; give --data or train.sequence_tokens"
                                    : "from the corpus";
  return fmt::format("{}targets of {:.0f} tokens, which fill {:.0f}% of a {} ({})",
                     workload.corpus.info.parallel()
                         ? fmt::format("sources of {:.0f} and ", sequences.source_length())
                         : "",
                     sequences.target_length(), 100 * sequences.target_fill(),
                     WindowSlices(workload.config.train()) > 1 ? "window" : "micro-batch", origin);
}

std::string DescribeMachines(const ForecastRequest& request, const Allotment& share) {
  return fmt::format(
      "{}: {} host(s), {} rank(s) on each, with {} and {}; times are {}", request.cluster.name(),
      CeilDiv(request.world_size, share.ranks_per_host), share.ranks_per_host,
      OnGpu(request.cluster) ? "a GPU" : fmt::format("{} thread(s)", share.threads),
      share.memory_bytes > 0 ? FormatBytes(share.memory_bytes) : "unlimited memory",
      request.cluster.samples().empty() ? "estimated from its rates" : "from measured units");
}

}  // namespace

std::string FormatSeconds(double seconds) {
  if (seconds >= 0.9995) return fmt::format("{:.{}f} s", seconds, seconds < 100 ? 2 : 0);
  return fmt::format("{:.3g} ms", 1e3 * seconds);
}

Limit LimitOf(const Forecast& forecast) {
  const Breakdown& time = forecast.time;
  const double pipeline = time.pipeline_seconds;
  const bool at_floor = time.floor_seconds > 0.5 * pipeline;
  const std::vector<std::pair<double, Limit>> losses = {
      {time.imbalance * pipeline,
       {"imbalance", fmt::format("others wait for rank {}, so use fewer ranks in a pipeline, or "
                                 "more even stages",
                                 time.busiest_rank)}},
      {time.fill_and_drain * pipeline,
       at_floor
           ? Limit{"one micro-batch's path",
                   forecast.spec.depth.encoder == 0
                       ? "use smaller micro-batches, which may be slices of a window, or a shorter "
                         "pipeline"
                       : "use smaller micro-batches, or a shorter pipeline"}
           : Limit{"fill and drain", "use more micro-batches, more chunks or a shorter pipeline"}},
      {time.links * pipeline, {"waiting on links", "use fewer chunks or larger micro-batches"}},
      {forecast.jitter * pipeline, {"ranks that drift in speed", "give each cores of its own"}},
      {time.tied_seconds,
       {"the shared table's transfers",
        "use more tokens in a step, or model.share_embeddings=false"}},
      {time.optimizer_seconds, {"the optimizer", "use more tokens in a step"}},
      {time.replica_seconds, {"the exchange between replicas", "use more tokens in a step"}}};
  const auto& [seconds, limit] =
      *std::ranges::max_element(losses, {}, &std::pair<double, Limit>::first);
  constexpr double kNegligible = 0.1;
  if (seconds >= kNegligible * time.step_seconds()) return limit;
  return forecast.plan.recompute()
             ? Limit{"compute, with recomputation", "more memory would spare that"}
             : Limit{"compute"};
}

namespace {

std::string DescribeLimit(const Forecast& forecast) {
  const auto [name, cure] = LimitOf(forecast);
  return cure.empty() ? name : name + "; " + cure;
}

}  // namespace

std::string ForecastText(const ForecastRequest& request, const Forecast& forecast,
                         const Advice& advice) {
  const ModelSpec& spec = forecast.spec;
  const proto::Plan& plan = forecast.plan;
  const Breakdown& time = forecast.time;
  std::string text;
  const auto line = [&](std::string_view label, const std::string& words) {
    text += fmt::format("{:<9}{}\n", label, words);
  };
  int64_t peak = 0;
  for (int rank = 0; rank < plan.ranks_size(); ++rank)
    peak = std::max(peak, forecast.PeakBytes(rank));
  line("answer", fmt::format("it fits, in {} a rank, and a step takes {}: {:.0f} target tokens/s",
                             FormatBytes(peak), FormatSeconds(time.step_seconds()),
                             forecast.tokens_per_second));
  line("speed", fmt::format("{} MFU, and {} efficiency against one device", Percent(forecast.mfu),
                            Percent(forecast.efficiency)));
  line("limit", DescribeLimit(forecast));
  if (!forecast.graphs_fit) {
    line("graphs", "may not all fit beside that, and a stage without them is slower than this");
  }
  line("run", DescribeRun(request, forecast));
  if (forecast.checkpoints > 0) {
    const auto disk =
        static_cast<double>(forecast.checkpoints) * static_cast<double>(forecast.checkpoint_bytes);
    line("disk", fmt::format("{} for up to {} checkpoints of {}",
                             FormatBytes(static_cast<int64_t>(std::min(disk, 0x1p62))),
                             forecast.checkpoints, FormatBytes(forecast.checkpoint_bytes)));
  }
  if (const std::optional<Split>& faster = advice.faster) {
    line("faster", fmt::format("{} a step, or {:.2f} times as fast, with {}",
                               FormatSeconds(faster->step_seconds),
                               time.step_seconds() / faster->step_seconds,
                               faster->KeysBeside(request.workload.config)));
  } else if (const auto why = WhyNotSplit(request.workload.config, request.workload.corpus)) {
    line("faster", fmt::format("not looked for, since {}", *why));
  } else {
    line("faster", "none found, among other numbers of replicas and sizes of micro-batch");
  }
  line("submit", advice.sbatch);
  text += "\n";
  line("model", fmt::format("{}+{} layers, {}, {} pieces, {} parameters, {}", spec.depth.encoder,
                            spec.depth.decoder, spec.ShapeText(), spec.vocabulary,
                            CountParameters(spec), spec.PrecisionWord()));
  line("lengths", DescribeSequences(request.workload));
  line("cluster", DescribeMachines(request, forecast.allotment));
  line("layout", fmt::format("{}, {} stage(s) on {} rank(s) x {} replica(s){}, {}, {:g} in flight",
                             plan.schedule(), plan.stages_size(), plan.ranks_size(),
                             forecast.machines.replicas, plan.recompute() ? ", recomputing" : "",
                             DescribeStep(request.workload.config.train()),
                             std::round(100 * PeakInFlight(plan)) / 100));
  line("step",
       fmt::format("pipeline {}, shared table {}, optimizer {}, replicas {}",
                   FormatSeconds(time.pipeline_seconds), FormatSeconds(time.tied_seconds),
                   FormatSeconds(time.optimizer_seconds), FormatSeconds(time.replica_seconds)));
  line("floor",
       fmt::format("{} for one {} to go through all stages and back",
                   FormatSeconds(time.floor_seconds), spec.sliced() ? "window" : "micro-batch"));
  line("bubble",
       fmt::format("{}: fill and drain {}, imbalance {}, waiting on links {}, jitter {}",
                   Percent(forecast.bubble()), Percent(time.fill_and_drain),
                   Percent(time.imbalance), Percent(time.links), Percent(forecast.jitter)));
  return text + "\n" + MemoryTable(forecast);
}

std::string ForecastJson(const ForecastRequest& request, const Forecast& forecast,
                         const Advice& advice) {
  const proto::Plan& plan = forecast.plan;
  const Breakdown& time = forecast.time;
  const Split own = {request.workload.config, time.step_seconds()};
  const Split by_replicas = advice.faster_by_replicas.value_or(own);
  const Split best = advice.faster.value_or(own);
  const proto::Sequences& sequences = request.workload.packing.sequences;
  nlohmann::ordered_json json = {{"step_seconds", time.step_seconds()},
                                 {"bubble", forecast.bubble()},
                                 {"tokens_per_second", forecast.tokens_per_second},
                                 {"mfu", forecast.mfu},
                                 {"efficiency", forecast.efficiency},
                                 {"floor_seconds", time.floor_seconds},
                                 {"limit", DescribeLimit(forecast)},
                                 {"source_length", sequences.source_length()},
                                 {"target_length", sequences.target_length()},
                                 {"checkpoint_bytes", forecast.checkpoint_bytes},
                                 {"checkpoints", forecast.checkpoints},
                                 {"step_parts",
                                  {{"pipeline", time.pipeline_seconds},
                                   {"shared_table", time.tied_seconds},
                                   {"optimizer", time.optimizer_seconds},
                                   {"replicas", time.replica_seconds}}},
                                 {"bubble_parts",
                                  {{"fill_and_drain", time.fill_and_drain},
                                   {"imbalance", time.imbalance},
                                   {"links", time.links},
                                   {"jitter", forecast.jitter}}},
                                 {"parameters", CountParameters(forecast.spec)},
                                 {"schedule", plan.schedule()},
                                 {"recompute", plan.recompute()},
                                 {"slices", plan.slices()},
                                 {"replicas_together", plan.replicas_together()},
                                 {"peak_inflight", PeakInFlight(plan)},
                                 {"partition", LayersOf(plan)},
                                 {"head_slices", HeadSlicesOf(plan)},
                                 {"placement", LayoutOf(plan).stage_ranks},
                                 {"best_split",
                                  {{"data_parallel", by_replicas.config.pipeline().data_parallel()},
                                   {"step_seconds", by_replicas.step_seconds}}},
                                 {"suggestion",
                                  {{"data_parallel", best.config.pipeline().data_parallel()},
                                   {"microbatch_tokens", best.config.train().microbatch_tokens()},
                                   {"microbatches", best.config.train().microbatches()},
                                   {"step_seconds", best.step_seconds},
                                   {"keys", best.KeysBeside(own.config)},
                                   {"sbatch", advice.sbatch}}}};
  if (const std::optional<double> steps = forecast.steps) {
    json["run"] = {{"steps", *steps},
                   {"days", *steps * time.step_seconds() / kDay},
                   {"device_hours", DeviceHours(request, forecast, *steps)}};
  }
  for (int rank = 0; rank < request.world_size; ++rank) {
    json["peak_bytes"].push_back(
        forecast.PeakBytes(rank / plan.replicas_together() % plan.ranks_size()));
  }
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const RankMemory& memory = forecast.memory[rank];
    json["memory_parts"].push_back({{"state", memory.state},
                                    {"activations", memory.activations},
                                    {"messages", memory.messages},
                                    {"graphs", memory.graphs},
                                    {"overhead", memory.overhead},
                                    {"checkpoint", forecast.snapshot_bytes[rank]}});
  }
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace deeppipe
