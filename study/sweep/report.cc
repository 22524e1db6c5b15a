#include "study/sweep/report.h"

#include <fmt/format.h>

#include <algorithm>

#include "model/description.h"
#include "runtime/io/files.h"
#include "study/forecast/forecast_report.h"
#include "study/sweep/plots.h"

namespace deeppipe {
namespace {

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
figure { margin: 0.8em 0; } figcaption { font-size: 13px; }
</style>
)";

struct Row {
  const Point& point;
  std::string_view source;            // Of its figures, or why it has none.
  const proto::StepFigures* figures;  // Null if it has none.

  int ranks() const { return point.result ? point.result->ranks() : point.ranks; }
  std::string layout() const { return point.result ? point.result->layout() : ""; }
  std::string note() const { return point.result ? point.result->note() : ""; }
};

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

std::string HtmlRow(const Row& row) {
  const ModelSpec spec = ModelSpec::From(row.point.config);
  const proto::Config& config = row.point.config;
  std::string html = fmt::format(
      R"(<tr class="{}"><td>{}+{}<td>{}/{}/{}<td>{}<td>{} &times; {}<td>{}<td class="words">{})"
      R"(<td class="words">{})",
      row.source == "simulated" ? "simulated" : "", spec.depth.encoder, spec.depth.decoder,
      spec.hidden, spec.ffn, spec.heads, Abbreviated(static_cast<double>(CountParameters(spec))),
      row.ranks() > 0 ? std::to_string(row.ranks()) : "any", config.pipeline().data_parallel(),
      config.train().microbatches(),
      Escaped(row.layout().starts_with(config.pipeline().schedule()) ? row.layout()
              : row.layout().empty()                                 ? config.pipeline().schedule()
                                     : config.pipeline().schedule() + ": " + row.layout()),
      row.source);
  if (row.figures == nullptr) {
    return html + fmt::format("<td colspan=\"4\" class=\"words\">{}\n", Escaped(row.note()));
  }
  html += fmt::format("<td>{}<td>{}<td>{:.1f}%<td>{}\n", FormatSeconds(row.figures->step_seconds()),
                      Abbreviated(row.figures->tokens_per_second()), 100 * row.figures->bubble(),
                      FormatBytes(row.figures->peak_bytes()));
  if (row.note().empty()) return html;
  return html + fmt::format("<tr><td colspan=\"11\" class=\"words\">{}\n", Escaped(row.note()));
}

// Of the last point of each series that has one, all on one scale.
std::string Timelines(const SweepPoints& swept) {
  constexpr size_t kMaxSeries = 8;
  std::vector<const Point*> chosen;
  for (const Point& point : swept.points) {
    if (!point.result || point.result->simulated().tasks().empty()) continue;
    const auto same = std::ranges::find(chosen, point.series, &Point::series);
    if (same != chosen.end()) {
      *same = &point;
    } else if (chosen.size() < kMaxSeries) {
      chosen.push_back(&point);
    }
  }
  if (chosen.empty()) return "";
  double seconds = 0;
  for (const Point* point : chosen) {
    const proto::PointResult& result = *point->result;
    seconds =
        std::max({seconds, result.simulated().step_seconds(), result.measured().step_seconds()});
    for (const proto::TimedTask& task : result.measured().tasks())
      seconds = std::max<double>(seconds, task.end());
  }
  std::string html =
      "<h3>Timelines</h3>\n<p>A row for each rank. Blue is F, green B, orange W, dark green both "
      "at "
      "once, and white idle. The black line marks the step time of the table.</p>\n";
  for (const Point* point : chosen) {
    for (const auto& [source, figures] : {std::pair("simulated", &point->result->simulated()),
                                          {"measured, last step", &point->result->measured()}}) {
      if (figures->tasks().empty()) continue;
      html += fmt::format("<figure><figcaption>{}, {} {}: {}</figcaption>\n{}</figure>\n",
                          Escaped(point->series), swept.x_name, point->x, source,
                          PlotTimeline(*figures, 1.005 * seconds));
    }
  }
  return html;
}

std::string Section(const SweepPoints& swept) {
  const proto::Sweep& sweep = swept.sweep;
  const proto::Config& config = swept.points.front().config;
  std::string held = sweep.hold();
  if (sweep.has_layers_per_rank())
    held = fmt::format("{} layers per rank", sweep.layers_per_rank());
  if (sweep.has_memory_gib()) held = fmt::format("{} GiB of memory per rank", sweep.memory_gib());
  std::string html = fmt::format(
      "<section><h2>{}</h2>\n<p>Held fixed: {}. Micro-batches of {} tokens, and {} pieces. "
      "{}</p>\n{}"
      "<table><tr><th>layers<th>shape<th>parameters<th>ranks &times; replicas<th>micro-batches"
      "<th class=\"words\">plan<th "
      "class=\"words\">source<th>step<th>tokens/s<th>bubble<th>memory\n",
      Escaped(sweep.name()), held, config.train().microbatch_tokens(), config.model().vocab_size(),
      swept.cluster
          ? fmt::format("Simulated on {}, from {}.", Escaped(swept.cluster->name()),
                        swept.cluster->samples().empty() ? "estimated rates" : "measured units")
          : "On the machines that ran the study.",
      PlotSweep(swept));
  for (const Row& row : RowsOf(swept)) html += HtmlRow(row);
  return html + "</table>\n" + Timelines(swept) + "</section>\n";
}

}  // namespace

std::string StudyCsv(const StudyPoints& listed) {
  std::string csv =
      "sweep,cluster,hold,depth,hidden,ffn,heads,parameters,ranks,replicas,microbatches,schedule,"
      "layout,source,step_seconds,tokens_per_second,bubble,peak_bytes,note\n";
  for (const SweepPoints& swept : listed.sweeps) {
    for (const Row& row : RowsOf(swept)) {
      const proto::Config& config = row.point.config;
      const ModelSpec spec = ModelSpec::From(config);
      const proto::StepFigures* step = row.figures;
      csv += fmt::format(
          "{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{}\n", CsvText(swept.sweep.name()),
          CsvText(swept.cluster ? swept.cluster->name() : ""), swept.sweep.hold(),
          spec.depth.total(), spec.hidden, spec.ffn, spec.heads, CountParameters(spec),
          row.ranks() > 0 ? std::to_string(row.ranks()) : "", config.pipeline().data_parallel(),
          config.train().microbatches(), config.pipeline().schedule(), CsvText(row.layout()),
          row.source,
          step == nullptr
              ? ",,,"
              : fmt::format("{:.6g},{:.6g},{:.6g},{}", step->step_seconds(),
                            step->tokens_per_second(), step->bubble(), step->peak_bytes()),
          CsvText(row.note()));
    }
  }
  return csv;
}

std::string StudyHtml(const StudyPoints& listed) {
  std::string html =
      fmt::format("{0}<title>{1}</title>\n<h1>{1}</h1>\n", kHead, Escaped(listed.study.name()));
  html += fmt::format(
      "<p>A measured figure is the median of {} steps. The bubble is the idle share of the "
      "pipeline "
      "phase, as a mean over ranks. Padding does not count as tokens.</p>\n",
      listed.study.steps());
  for (const SweepPoints& swept : listed.sweeps) html += Section(swept);
  return html + "</html>\n";
}

}  // namespace deeppipe
