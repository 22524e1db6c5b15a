#include "study/report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "model/config.h"
#include "model/description.h"
#include "runtime/io/files.h"
#include "runtime/io/svg.h"
#include "study/forecast/forecast_report.h"
#include "study/report/chart.h"
#include "study/report/plots.h"
#include "study/report/rows.h"
#include "study/sweep/trials.h"

namespace deeppipe {
namespace {

using svg::Escaped;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 sans-serif; max-width: 1280px; margin: 2em auto; padding: 0 1em; color: #222; }
p { max-width: 990px; }
svg { display: block; max-width: 100%; height: auto; }
section { margin-top: 2.5em; border-top: 1px solid #ccc; overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; width: 100%; }
table, details { margin-top: 1em; }
th, td { padding: 2px 6px; text-align: right; border-bottom: 1px solid #e4e4e4; }
td:not(.words, .shape) { white-space: nowrap; }
td.words, th.words { text-align: left; }
tr.simulated { color: #666; font-style: italic; }
tr.fastest { font-weight: bold; background: #eef6ee; }
</style>
)";

// What the point asked for, and what its plan used.
std::string DescribePlan(const Row& row) {
  const proto::PointResult& result = row.result();
  const std::string& asked = row.point.schedule;
  if (!result.has_chunks()) return result.has_layout() ? asked + ": " + result.layout() : asked;
  return fmt::format("{}, {} chunk(s){}", asked, result.chunks(),
                     result.recompute() ? ", recomputing" : "");
}

constexpr std::string_view kModelHead =
    R"(<table><tr><th class="words">series<th>layers<th>shape<th>parameters<th>FLOP a token)";

std::string ModelCells(const Row& row) {
  const ModelSpec spec = SpecOf(row.point.config);
  const std::string layers = spec.depth.has_both()
                                 ? fmt::format("{}+{}", spec.depth.encoder, spec.depth.decoder)
                                 : std::to_string(spec.depth.total());
  return fmt::format(R"(<td class="words">{}<td>{}<td class="shape">{}<td>{}<td>{})",
                     Escaped(row.point.series), layers, spec.ShapeText(),
                     Abbreviated(static_cast<double>(CountParameters(spec))),
                     row.flops_per_token() > 0 ? Abbreviated(row.flops_per_token()) : "");
}

std::string CostRow(const Row& row) {
  const proto::TrainConfig train = row.point.config_used().train();
  std::string html = fmt::format(
      R"(<tr class="{}{}" title="{}">{}<td>{} &times; {}<td>{} &times; {})"
      R"(<td class="words">{}<td class="words">{}{})",
      row.source == "simulated" ? "simulated" : "", row.fastest ? " fastest" : "",
      row.config_name(), ModelCells(row), row.ranks() > 0 ? std::to_string(row.ranks()) : "any",
      row.replicas(), train.microbatches(), train.microbatch_tokens(), Escaped(DescribePlan(row)),
      row.source, row.fastest ? ", fastest" : "");
  const std::string note = Escaped(row.result().note());
  if (row.figures == nullptr)
    return html + fmt::format("<td colspan=\"6\" class=\"words\">{}\n", note);
  html += fmt::format(
      "<td>{}<td>{}<td>{}<td>{:.1f}%<td>{}<td class=\"words\">{}\n",
      FormatSeconds(row.figures->step_seconds()), Abbreviated(row.figures->tokens_per_second()),
      row.figures->has_mfu() ? fmt::format("{:.1f}%", 100 * row.figures->mfu()) : "",
      100 * row.figures->bubble(), FormatBytes(row.figures->peak_bytes()),
      row.source == "simulated" ? Escaped(row.result().limit()) : "");
  if (note.empty()) return html;
  return html + fmt::format("<tr><td colspan=\"15\" class=\"words\">{}\n", note);
}

std::string CostTable(const SweepPoints& swept) {
  std::string html = fmt::format(
      "{}<th>ranks &times; replicas<th>micro-batches &times; tokens<th class=\"words\">plan"
      "<th class=\"words\">source<th>step<th>tokens/s<th>MFU<th>bubble<th>memory"
      "<th class=\"words\">limit\n",
      kModelHead);
  for (const Row& row : RowsOf(swept)) {
    if (row.trial == nullptr) html += CostRow(row);
  }
  return html + "</table>\n";
}

std::string DescribeRate(const SweepPoints& swept, const Point& point) {
  if (point.tutor) return fmt::format("best at {} layers", swept.points[*point.tutor].x);
  const size_t count = RatesOf(point).size();
  return fmt::format("{}{}", count == 1 ? "the only one" : fmt::format("best of {}", count),
                     !IsSettled(point)     ? " so far"
                     : IsBestAtEdge(point) ? ", <b>at the edge</b>"
                                           : "");
}

std::string QualityRow(const SweepPoints& swept, const Point& point) {
  const std::optional<Rated> best = BestOf(point);
  const std::string model = "<tr>" + ModelCells({point, ""});
  if (!best || best->diverged()) {
    return fmt::format("{}<td colspan=\"8\" class=\"words\">{}\n", model,
                       best && IsSettled(point) ? "diverged" : "pending");
  }
  const proto::TrialResult& first = best->first();
  return fmt::format(
      "{}<td>{}<td "
      "class=\"words\">{}<td><b>{:.3f}</b><td>{}<td>{:.2f}{}<td>{}<td>{}<td>{:.1f}%\n",
      model, best->lr, DescribeRate(swept, point), best->mean,
      best->trials.size() > 1
          ? fmt::format("{:.3f} to {:.3f} ({})", best->low, best->high, best->trials.size())
          : "one seed",
      first.valid_nll_baseline(),
      first.has_source_gain()
          ? fmt::format("; {:.2f}", best->MeanOf([](const auto& one) { return one.source_gain(); }))
          : "",
      Abbreviated(static_cast<double>(first.tokens())),
      FormatSeconds(best->MeanOf([](const auto& one) { return one.seconds(); })),
      100 * best->MeanOf([](const auto& one) { return one.measured().mfu(); }));
}

std::string QualityTables(const SweepPoints& swept) {
  std::string html = fmt::format(
      "{}<th>rate<th>chosen as<th>loss<th>range (seeds)<th>loss of counts{}"
      "<th>tokens<th>time<th>MFU\n",
      kModelHead, SpecOf(swept.points.front().config).depth.has_both() ? "; source gain" : "");
  for (const Point& point : swept.points) html += QualityRow(swept, point);
  html += fmt::format(
      "</table>\n<details><summary>Every trial</summary>{}<th>rate<th>seed<th>loss<th>time"
      "<th>ranks &times; replicas<th class=\"words\">config\n",
      kModelHead);
  for (const Row& row : RowsOf(swept)) {
    if (row.trial == nullptr) continue;
    const bool learnt = row.figures != nullptr;
    html += fmt::format(
        "<tr>{}<td>{}<td>{}<td>{}<td>{}<td>{} &times; {}<td class=\"words\">{}\n", ModelCells(row),
        row.trial->lr, row.trial->seed,
        learnt ? fmt::format("{:.3f}", row.trained().valid_nll()) : std::string(row.source),
        learnt ? FormatSeconds(row.trained().seconds()) : "", row.ranks(), row.replicas(),
        row.config_name());
  }
  return html + "</table></details>\n";
}

// One model at one place on the axis: the last of those where the most series can be drawn.
std::vector<const Point*> PointsToDraw(const SweepPoints& swept) {
  constexpr size_t kMaxSeries = 8;
  std::map<std::pair<int, std::string>, std::vector<const Point*>> by_x;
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

std::string Section(const SweepPoints& swept, const SeriesColours& colours) {
  const proto::Sweep& sweep = swept.sweep;
  std::string held = sweep.hold();
  if (sweep.has_layers_per_rank())
    held = fmt::format("{} layers per rank", sweep.layers_per_rank());
  if (sweep.has_memory_gib()) held = fmt::format("{} GiB of memory per rank", sweep.memory_gib());
  std::string method =
      swept.cluster
          ? fmt::format("Simulated on {}, from {}.", Escaped(swept.cluster->name()),
                        swept.cluster->samples().empty() ? "estimated rates" : "measured units")
          : "On the machines that ran the study.";
  if (swept.trains()) {
    method =
        "Trained on the machines that ran the study. A loss is in nats on the validation text, at "
        "the model's best rate. It is a mean over the seeds, and its bar is their range. " +
        (swept.cluster ? method : "");
  }
  return fmt::format(
      "<section><h2>{}</h2>\n<p>Held fixed: {}. The vocabulary has {} pieces. "
      "{}</p>\n{}{}{}{}{}</section>\n",
      Escaped(sweep.name()), held, swept.points.front().config.model().vocab_size(), method,
      sweep.has_comment() ? fmt::format("<p>{}</p>\n", Escaped(sweep.comment())) : "",
      PlotSweep(swept, colours), swept.trains() ? QualityTables(swept) : "",
      swept.simulates() ? CostTable(swept) : "", Timelines(swept));
}

}  // namespace

std::string StudyHtml(const StudyPoints& listed) {
  std::string html =
      fmt::format("{0}<title>{1}</title>\n<h1>{1}</h1>\n", kHead, Escaped(listed.study.name()));
  html +=
      "<p>A measured speed is a median over steps. The bubble is the idle share of the pipeline "
      "phase, as a mean over ranks. Padding does not count as tokens. Arithmetic and MFU count the "
      "forward and backward passes, without recomputation.</p>\n";
  const SeriesColours colours = ColoursOf(listed);
  for (const SweepPoints& swept : listed.sweeps) html += Section(swept, colours);
  return html + "</html>\n";
}

}  // namespace deeppipe
