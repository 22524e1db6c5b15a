#include "study/forecast/forecast_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/planning/costs.h"
#include "model/description.h"
#include "parallel/simulate/order_timing.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

// As `pipeline.partition` counts them: the head is no layer.
std::vector<int> LayersPerStage(const proto::Plan& plan) {
  std::vector<int> layers = LayoutOf(plan).units;
  --layers.back();
  return layers;
}

double PeakInFlight(const proto::Plan& plan) {
  return 1.0 * PeakChunks(OrderOf(plan)) * plan.ranks_size() / plan.stages_size();
}

std::string Percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

std::string MemoryTable(const Forecast& forecast) {
  const proto::Plan& plan = forecast.plan;
  const std::vector<int> layers = LayersPerStage(plan);
  std::vector<std::vector<std::string>> stages(plan.ranks_size());
  for (int stage = 0; stage < plan.stages_size(); ++stage) {
    const char* head = stage + 1 == plan.stages_size() ? "+head" : "";
    stages[plan.stages(stage).rank()].push_back(fmt::format("{}{}", layers[stage], head));
  }
  constexpr const char* kRow = "{:>4} {:>11} {:>11} {:>11} {:>11} {:>11} {:>11}  {}\n";
  std::string text = fmt::format(kRow, "rank", "state", "activations", "messages", "overhead",
                                 "checkpoint", "peak", "layers in each stage");
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const RankMemory& memory = forecast.memory[rank];
    const auto cell = [](int64_t bytes) { return bytes > 0 ? FormatBytes(bytes) : "-"; };
    text +=
        fmt::format(kRow, rank, cell(memory.state), cell(memory.activations), cell(memory.messages),
                    cell(memory.overhead), cell(forecast.snapshot_bytes[rank]),
                    cell(forecast.PeakBytes(rank)), fmt::join(stages[rank], " "));
  }
  return text;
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

namespace {

// What limits the step, and what would help.
std::string Limit(const Forecast& forecast) {
  const Breakdown& time = forecast.time;
  const bool by_head = time.heaviest_unit + 1 == std::ssize(forecast.chain.units);
  const double pipeline = time.pipeline_seconds;
  const std::vector<std::pair<double, std::string>> losses = {
      {time.imbalance * pipeline,
       by_head && time.heaviest_unit_share > 0.5
           ? fmt::format("the vocabulary head, on rank {}, which no partition can share out; give "
                         "further ranks to pipeline.data_parallel",
                         time.busiest_rank)
           : fmt::format("imbalance: others wait for rank {}; use fewer ranks in a pipeline, or "
                         "more even stages",
                         time.busiest_rank)},
      {time.fill_and_drain * pipeline,
       "fill and drain; use more micro-batches, more chunks or a shorter pipeline"},
      {time.links * pipeline, "waiting on links; use fewer chunks or larger micro-batches"},
      {forecast.jitter * pipeline, "ranks that drift in speed; give each cores of its own"},
      {time.tied_seconds,
       "exchanging the shared table's gradients; use more micro-batches, or "
       "model.share_embeddings=false"},
      {time.optimizer_seconds, "the optimizer; use more tokens in a step"},
      {time.replica_seconds, "the exchange between replicas; use more tokens in a step"}};
  const auto& [seconds, cause] = *std::ranges::max_element(losses);
  constexpr double kNegligible = 0.1;
  if (seconds >= kNegligible * time.step_seconds()) return cause;
  return forecast.plan.recompute() ? "compute, with recomputation; more memory would spare that"
                                   : "compute";
}

}  // namespace

std::string ForecastText(const ForecastRequest& request, const Forecast& forecast,
                         const std::optional<ReplicaCount>& faster) {
  const ModelSpec& spec = forecast.spec;
  const proto::Plan& plan = forecast.plan;
  const Breakdown& time = forecast.time;
  std::string text;
  const auto line = [&](std::string_view label, const std::string& words) {
    text += fmt::format("{:<9}{}\n", label, words);
  };
  line("model",
       fmt::format("{}+{} layers, {}/{}/{}, {} pieces, {} parameters, {}", spec.depth.encoder,
                   spec.depth.decoder, spec.hidden, spec.ffn, spec.heads, spec.vocabulary,
                   CountParameters(spec), spec.PrecisionWord()));
  line("cluster", DescribeMachines(request, forecast.allotment));
  line("layout", fmt::format("{}, {} stage(s) on {} rank(s) x {} replica(s){}, {} micro-batches of "
                             "{} tokens, {:.3g} in flight",
                             plan.schedule(), plan.stages_size(), plan.ranks_size(),
                             forecast.machines.replicas, plan.recompute() ? ", recomputing" : "",
                             request.workload.config.train().microbatches(), spec.capacity,
                             PeakInFlight(plan)));
  text += "\n" + MemoryTable(forecast) + "\n";
  line("step",
       fmt::format("{}, {:.0f} target tokens/s: pipeline {}, shared table {}, optimizer {}, "
                   "replicas {}",
                   FormatSeconds(time.step_seconds()), forecast.tokens_per_second,
                   FormatSeconds(time.pipeline_seconds), FormatSeconds(time.tied_seconds),
                   FormatSeconds(time.optimizer_seconds), FormatSeconds(time.replica_seconds)));
  line("bubble",
       fmt::format("{}: fill and drain {}, imbalance {}, waiting on links {}, jitter {}",
                   Percent(forecast.bubble()), Percent(time.fill_and_drain),
                   Percent(time.imbalance), Percent(time.links), Percent(forecast.jitter)));
  line("limit", Limit(forecast));
  if (faster) {
    line("split",
         fmt::format("pipeline.data_parallel={} is the best split of {} ranks: {} a step",
                     faster->replicas, request.world_size, FormatSeconds(faster->step_seconds)));
  } else if (request.world_size > 1) {
    line("split", "no other pipeline.data_parallel is faster");
  }
  return text;
}

std::string ForecastJson(const ForecastRequest& request, const Forecast& forecast,
                         const std::optional<ReplicaCount>& faster) {
  const proto::Plan& plan = forecast.plan;
  const Breakdown& time = forecast.time;
  const ReplicaCount best =
      faster.value_or(ReplicaCount{forecast.machines.replicas, time.step_seconds()});
  nlohmann::ordered_json json = {
      {"step_seconds", time.step_seconds()},
      {"bubble", forecast.bubble()},
      {"tokens_per_second", forecast.tokens_per_second},
      {"limit", Limit(forecast)},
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
      {"peak_inflight", PeakInFlight(plan)},
      {"partition", LayersPerStage(plan)},
      {"placement", LayoutOf(plan).stage_ranks},
      {"best_split", {{"data_parallel", best.replicas}, {"step_seconds", best.step_seconds}}}};
  for (int rank = 0; rank < request.world_size; ++rank) {
    json["peak_bytes"].push_back(forecast.PeakBytes(rank % plan.ranks_size()));
  }
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const RankMemory& memory = forecast.memory[rank];
    json["memory_parts"].push_back({{"state", memory.state},
                                    {"activations", memory.activations},
                                    {"messages", memory.messages},
                                    {"overhead", memory.overhead},
                                    {"checkpoint", forecast.snapshot_bytes[rank]}});
  }
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace deeppipe
