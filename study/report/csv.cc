#include "study/report/csv.h"

#include <fmt/ranges.h>

#include <utility>

#include "model/config.h"
#include "model/description.h"
#include "study/report/rows.h"
#include "study/sweep/trials.h"

namespace deeppipe {
namespace {

// A spreadsheet would run a cell that starts like a formula, even in quotes.
std::string Quoted(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  const bool formula =
      first != std::string_view::npos &&
      (first > 0 || std::string_view("=+-@").find(text[first]) != std::string_view::npos);
  std::string cell = formula ? "\"'" : "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

// One row, beside the names of its columns.
struct Cells {
  std::vector<std::string_view> names;
  std::vector<std::string> values;

  template <typename Value>
  void Add(std::string_view name, const Value& value, bool known = true) {
    names.push_back(name);
    values.push_back(known ? fmt::format("{}", value) : "");
  }
  void AddRounded(std::string_view name, double value, bool known) {
    Add(name, fmt::format("{:.6g}", value), known);
  }
  // Each column has the name of a field of the message, and is empty if that is not set.
  void AddFields(const google::protobuf::Message& message,
                 std::initializer_list<const char*> fields, bool rounded = true) {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    for (const char* name : fields) {
      const auto* field = message.GetDescriptor()->FindFieldByName(name);
      const double value = reflection.GetDouble(message, field);
      const bool known = reflection.HasField(message, field);
      rounded ? AddRounded(name, value, known) : Add(name, value, known);
    }
  }
};

void AddCost(const SweepPoints& swept, const Row& row, Cells& cells) {
  const proto::Config config = row.point.config_used();
  const ModelSpec spec = SpecOf(config);
  const proto::PointResult& result = row.result();
  const proto::StepFigures& step =
      row.figures != nullptr ? *row.figures : proto::StepFigures::default_instance();
  cells.Add("sweep", Quoted(swept.sweep.name()));
  cells.Add("cluster", Quoted(swept.cluster && row.trial == nullptr ? swept.cluster->name() : ""));
  cells.Add("hold", swept.sweep.hold());
  cells.Add("depth", spec.depth.total());
  cells.Add("hidden", spec.hidden);
  cells.Add("ffn", spec.ffn);
  cells.Add("heads", spec.heads);
  cells.Add("parameters", CountParameters(spec));
  cells.Add("ranks", row.ranks(), row.ranks() > 0);
  cells.Add("replicas", row.replicas());
  cells.Add("microbatches", config.train().microbatches());
  const bool lost_plan = row.is_shrunk() && !config.pipeline().plan().empty();
  cells.Add("schedule", Quoted(lost_plan ? config.pipeline().schedule() : row.point.schedule));
  cells.Add("layout", Quoted(result.layout()));
  cells.Add("source", row.source);
  cells.AddFields(step, {"step_seconds", "tokens_per_second", "bubble"});
  cells.Add("peak_bytes", step.peak_bytes(), step.has_peak_bytes());
  cells.Add("note",
            Quoted(row.is_shrunk()
                       ? "it trained on fewer devices than it asks for, and chose its own partition"
                       : result.note()));
  cells.Add("devices", int64_t{row.ranks()} * row.replicas(), row.ranks() > 0);
  cells.Add("microbatch_tokens", config.train().microbatch_tokens());
  cells.Add("chunks", result.chunks(), result.has_chunks());
  cells.Add("recompute", result.recompute(), result.has_recompute());
  cells.AddFields(step, {"fill_and_drain", "imbalance", "links", "jitter", "mfu", "efficiency",
                         "floor_seconds", "least_step_seconds", "most_step_seconds"});
  cells.Add("limit", Quoted(row.source == "simulated" ? result.limit() : ""));
  cells.Add("kv_heads", spec.kv_heads());
  cells.Add("norm", config.model().norm());
  cells.Add("series", Quoted(row.point.series));
  cells.AddRounded("flops_per_token", row.flops_per_token(), row.flops_per_token() > 0);
  const DeviceHours hours = HoursOf(row.point).value_or(DeviceHours());
  const bool priced = row.source == "simulated" && hours.total > 0;
  cells.AddRounded("device_hours", hours.total, priced);
  cells.AddRounded("arithmetic_hours", hours.arithmetic, priced);
  cells.AddRounded("recompute_hours", hours.recomputation, priced);
  cells.AddRounded("bubble_hours", hours.bubble, priced);
  cells.Add("config", row.config_name());
}

void AddQuality(const Row& row, Cells& cells) {
  const Trial& trial = row.trial != nullptr ? *row.trial : Trial();
  const proto::TrialResult& trained = row.trained();
  const std::optional<Rated> best = BestOf(row.point);
  cells.Add("lr", trial.lr, row.trial != nullptr);
  cells.Add("seed", trial.seed, row.trial != nullptr);
  cells.Add("best_lr", best && best->lr == trial.lr && !best->diverged(), trial.result.has_value());
  cells.AddFields(
      trained,
      {"valid_nll", "valid_nll_baseline", "valid_bits_per_byte", "source_gain", "valid_bleu"},
      /*rounded=*/false);
  cells.AddFields(trained, {"seconds"});
  cells.Add("tokens", trained.tokens(), trained.has_tokens());
  std::vector<std::string> skips;
  for (const proto::TrialResult::Skip& skip : trained.skips()) {
    skips.push_back(
        fmt::format("{}-{}:{}", skip.first(), skip.last(),
                    skip.has_valid_nll() ? fmt::format("{:.6g}", skip.valid_nll()) : "nan"));
  }
  cells.Add("valid_nll_without_layers", fmt::format("[{}]", fmt::join(skips, " ")), !skips.empty());
}

}  // namespace

std::string StudyCsv(const StudyPoints& listed) {
  std::string csv;
  for (const SweepPoints& swept : listed.sweeps) {
    for (const Row& row : RowsOf(swept)) {
      Cells cells;
      AddCost(swept, row, cells);
      AddQuality(row, cells);
      if (csv.empty()) csv = fmt::format("{}\n", fmt::join(cells.names, ","));
      csv += fmt::format("{}\n", fmt::join(cells.values, ","));
    }
  }
  return csv;
}

}  // namespace deeppipe
