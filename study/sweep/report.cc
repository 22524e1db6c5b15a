#include "study/sweep/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "model/config.h"
#include "model/description.h"
#include "runtime/io/choice.h"
#include "runtime/io/files.h"
#include "runtime/io/svg.h"
#include "study/forecast/forecast_report.h"
#include "study/sweep/plots.h"

namespace deeppipe {
namespace {

using svg::Escaped;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 sans-serif; max-width: 990px; margin: 2em auto; padding: 0 1em; color: #222; }
svg { display: block; max-width: 100%; height: auto; }
section { margin-top: 2.5em; border-top: 1px solid #ccc; overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; width: 100%; }
th, td { padding: 2px 8px; text-align: right; border-bottom: 1px solid #e4e4e4; }
td:not(.words) { white-space: nowrap; }
td.words, th.words { text-align: left; }
tr.simulated { color: #666; font-style: italic; }
tr.fastest { font-weight: bold; background: #eef6ee; }
</style>
)";

struct Row {
  const Point& point;
  std::string_view source;            // Of its figures, or why it has none.
  const proto::StepFigures* figures;  // Null if it has none.

  bool fastest = false;  // Of its rivals, if it has some.

  const proto::PointResult& result() const {
    return point.result ? *point.result : proto::PointResult::default_instance();
  }
};

// Points are compared only if they train the same model.
std::pair<int, int> ModelOf(const Point& point) {
  const proto::ModelConfig& model = point.config.model();
  return {model.encoder_layers() + model.decoder_layers(), model.hidden()};
}

// Marks the fastest of each group of rivals. Returns false if no row has a rival.
bool MarkFastest(std::vector<Row>& rows, bool same_model, bool same_x) {
  std::map<std::tuple<std::string_view, std::pair<int, int>, int>, std::vector<Row*>> groups;
  for (Row& row : rows) {
    if (row.figures == nullptr) continue;
    groups[{row.source, same_model ? ModelOf(row.point) : std::pair(0, 0),
            same_x ? row.point.x : 0}]
        .push_back(&row);
  }
  std::erase_if(groups, [](const auto& group) { return group.second.size() == 1; });
  for (const auto& [key, rivals] : groups) {
    std::ranges::max(rivals, {}, [](Row* row) {
      return row->figures->tokens_per_second();
    })->fastest = true;
  }
  return !groups.empty();
}

std::vector<Row> RowsOf(const SweepPoints& swept) {
  std::vector<Row> rows;
  for (const Point& point : swept.points) {
    if (!point.result) {
      rows.push_back({point, "pending", nullptr});
    } else if (!point.result->has_simulated()) {
      rows.push_back({point, point.result->fits() ? "refused" : "does not fit", nullptr});
    } else {
      rows.push_back({point, "simulated", &point.result->simulated()});
      if (point.result->has_measured())
        rows.push_back({point, "measured", &point.result->measured()});
    }
  }
  // Models of equal parameters are there to be compared with one another.
  const bool equal = ChoiceOf<proto::Sweep::Hold>(swept.sweep.hold()) == proto::Sweep::PARAMETERS;
  if (!MarkFastest(rows, true, true) && !MarkFastest(rows, true, false) && equal) {
    MarkFastest(rows, false, false);
  }
  return rows;
}

// A spreadsheet would run a cell that starts like a formula, even in quotes.
std::string CsvText(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  const bool formula =
      first != std::string_view::npos &&
      (first > 0 || std::string_view("=+-@").find(text[first]) != std::string_view::npos);
  std::string cell = formula ? "\"'" : "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

// What the point asked for, and what its plan used.
std::string DescribePlan(const Row& row) {
  const proto::PointResult& result = row.result();
  const std::string& asked = row.point.schedule;
  if (!result.has_chunks()) return result.has_layout() ? asked + ": " + result.layout() : asked;
  return fmt::format("{}, {} chunk(s){}", asked, result.chunks(),
                     result.recompute() ? ", recomputing" : "");
}

std::string HtmlRow(const Row& row) {
  const proto::Config config = row.point.config_used();
  const ModelSpec spec = SpecOf(config);
  const int ranks = row.point.ranks_used();
  std::string html =
      fmt::format(R"(<tr class="{}{}"><td>{}+{}<td>{}<td>{}<td>{} &times; {}<td>{} &times; {})"
                  R"(<td class="words">{}<td class="words">{}{})",
                  row.source == "simulated" ? "simulated" : "", row.fastest ? " fastest" : "",
                  spec.depth.encoder, spec.depth.decoder, spec.ShapeText(),
                  Abbreviated(static_cast<double>(CountParameters(spec))),
                  ranks > 0 ? std::to_string(ranks) : "any", config.pipeline().data_parallel(),
                  config.train().microbatches(), spec.capacity, Escaped(DescribePlan(row)),
                  row.source, row.fastest ? ", fastest" : "");
  const std::string note = Escaped(row.result().note());
  if (row.figures == nullptr)
    return html + fmt::format("<td colspan=\"5\" class=\"words\">{}\n", note);
  html += fmt::format("<td>{}<td>{}<td>{:.1f}%<td>{}<td class=\"words\">{}\n",
                      FormatSeconds(row.figures->step_seconds()),
                      Abbreviated(row.figures->tokens_per_second()), 100 * row.figures->bubble(),
                      FormatBytes(row.figures->peak_bytes()),
                      row.source == "simulated" ? Escaped(row.result().limit()) : "");
  if (note.empty()) return html;
  return html + fmt::format("<tr><td colspan=\"12\" class=\"words\">{}\n", note);
}

// One model at one place on the axis: the last of those where the most series can be drawn.
std::vector<const Point*> PointsToDraw(const SweepPoints& swept) {
  constexpr size_t kMaxSeries = 8;
  std::map<std::pair<int, std::pair<int, int>>, std::vector<const Point*>> by_x;
  for (const Point& point : swept.points) {
    if (!point.result || point.result->simulated().tasks().empty()) continue;
    std::vector<const Point*>& alike = by_x[{point.x, ModelOf(point)}];
    if (alike.size() < kMaxSeries) alike.push_back(&point);
  }
  std::vector<const Point*> chosen;
  for (const auto& [x, points] : by_x) {
    if (points.size() >= chosen.size()) chosen = points;
  }
  return chosen;
}

std::string Timelines(const SweepPoints& swept) {
  const std::vector<const Point*> chosen = PointsToDraw(swept);
  if (chosen.empty()) return "";
  double seconds = 0;
  for (const Point* point : chosen) {
    const proto::PointResult& result = *point->result;
    seconds =
        std::max({seconds, result.simulated().step_seconds(), result.measured().step_seconds()});
    for (const proto::TimedTask& task : result.measured().tasks())
      seconds = std::max<double>(seconds, task.end());
  }
  std::string html = fmt::format(
      "<h3>Timelines at {} {}</h3>\n<p>All are on one scale of time. White is idle.</p>\n",
      swept.x_name, chosen.front()->x);
  for (const Point* point : chosen) {
    for (const auto& [source, figures] : {std::pair("simulated", &point->result->simulated()),
                                          {"measured, last step", &point->result->measured()}}) {
      if (figures->tasks().empty()) continue;
      html += PlotTimeline(*figures, fmt::format("{}: {}", point->series, source), seconds);
    }
  }
  return html;
}

// The columns after `note`.
std::string CsvDetails(const Row& row) {
  const proto::PointResult& result = row.result();
  const proto::StepFigures& step =
      row.figures != nullptr ? *row.figures : proto::StepFigures::default_instance();
  const auto number = [](bool known, double value) {
    return known ? fmt::format("{:.6g}", value) : "";
  };
  std::string cells = fmt::format(
      "{},{},{},{}", number(row.point.ranks_used() > 0, static_cast<double>(row.point.devices())),
      row.point.config_used().train().microbatch_tokens(),
      number(result.has_chunks(), result.chunks()),
      !result.has_recompute() ? ""
      : result.recompute()    ? "true"
                              : "false");
  for (const double value : {step.fill_and_drain(), step.imbalance(), step.links(), step.jitter(),
                             step.mfu(), step.efficiency(), step.floor_seconds()}) {
    cells += "," + number(step.has_mfu(), value);
  }
  for (const double value : {step.least_step_seconds(), step.most_step_seconds()}) {
    cells += "," + number(step.has_least_step_seconds(), value);
  }
  return cells + "," + CsvText(row.source == "simulated" ? result.limit() : "");
}

std::string Section(const SweepPoints& swept, const SeriesColours& colours) {
  const proto::Sweep& sweep = swept.sweep;
  const proto::Config& config = swept.points.front().config;
  std::string held = sweep.hold();
  if (sweep.has_layers_per_rank())
    held = fmt::format("{} layers per rank", sweep.layers_per_rank());
  if (sweep.has_memory_gib()) held = fmt::format("{} GiB of memory per rank", sweep.memory_gib());
  std::string html = fmt::format(
      "<section><h2>{}</h2>\n<p>Held fixed: {}. The vocabulary has {} pieces. {}</p>\n{}{}"
      "<table><tr><th>layers<th>shape<th>parameters<th>ranks &times; replicas"
      "<th>micro-batches &times; tokens<th class=\"words\">plan<th class=\"words\">source"
      "<th>step<th>tokens/s<th>bubble<th>memory<th class=\"words\">limit\n",
      Escaped(sweep.name()), held, config.model().vocab_size(),
      swept.cluster
          ? fmt::format("Simulated on {}, from {}.", Escaped(swept.cluster->name()),
                        swept.cluster->samples().empty() ? "estimated rates" : "measured units")
          : "On the machines that ran the study.",
      sweep.has_comment() ? fmt::format("<p>{}</p>\n", Escaped(sweep.comment())) : "",
      PlotSweep(swept, colours));
  for (const Row& row : RowsOf(swept)) html += HtmlRow(row);
  return html + "</table>\n" + Timelines(swept) + "</section>\n";
}

}  // namespace

std::string StudyCsv(const StudyPoints& listed) {
  std::string csv =
      "sweep,cluster,hold,depth,hidden,ffn,heads,parameters,ranks,replicas,microbatches,schedule,"
      "layout,source,step_seconds,tokens_per_second,bubble,peak_bytes,note,devices,"
      "microbatch_tokens,chunks,recompute,fill_and_drain,imbalance,links,jitter,mfu,efficiency,"
      "floor_seconds,least_step_seconds,most_step_seconds,limit,kv_heads\n";
  for (const SweepPoints& swept : listed.sweeps) {
    for (const Row& row : RowsOf(swept)) {
      const proto::Config config = row.point.config_used();
      const ModelSpec spec = SpecOf(config);
      const proto::StepFigures* step = row.figures;
      csv += fmt::format(
          "{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{}\n", CsvText(swept.sweep.name()),
          CsvText(swept.cluster ? swept.cluster->name() : ""), swept.sweep.hold(),
          spec.depth.total(), spec.hidden, spec.ffn, spec.heads, CountParameters(spec),
          row.point.ranks_used() > 0 ? std::to_string(row.point.ranks_used()) : "",
          config.pipeline().data_parallel(), config.train().microbatches(),
          CsvText(row.point.schedule), CsvText(row.result().layout()), row.source,
          step == nullptr
              ? ",,,"
              : fmt::format("{:.6g},{:.6g},{:.6g},{}", step->step_seconds(),
                            step->tokens_per_second(), step->bubble(), step->peak_bytes()),
          CsvText(row.result().note()), CsvDetails(row), spec.kv_heads());
    }
  }
  return csv;
}

std::string StudyHtml(const StudyPoints& listed) {
  std::string html =
      fmt::format("{0}<title>{1}</title>\n<h1>{1}</h1>\n", kHead, Escaped(listed.study.name()));
  html += fmt::format(
      "<p>A measured figure is the median of {} steps. The bubble is the idle share of the "
      "pipeline phase, as a mean over ranks. Padding does not count as tokens.</p>\n",
      listed.study.steps());
  const SeriesColours colours = ColoursOf(listed);
  for (const SweepPoints& swept : listed.sweeps) html += Section(swept, colours);
  return html + "</html>\n";
}

}  // namespace deeppipe
