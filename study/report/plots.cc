#include "study/report/plots.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "engine/planning/costs.h"
#include "parallel/simulate/picture.h"
#include "study/report/chart.h"
#include "study/report/quality_plots.h"
#include "study/report/rows.h"
#include "study/sweep/trials.h"

namespace deeppipe {
namespace {

// Okabe and Ito's palette, which colour-blind readers can tell apart.
constexpr std::array<std::string_view, 7> kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                                      "#e69f00", "#56b4e9", "#000000"};

struct Quantity {
  std::string_view title;
  Scale scale;
  double (*of)(const proto::StepFigures&);
};

constexpr std::array<Quantity, 3> kQuantities = {
    {{"Bubble, %", Scale::kFromZero,
      [](const proto::StepFigures& step) { return 100 * step.bubble(); }},
     {"Target tokens a second", Scale::kRatios,
      [](const proto::StepFigures& step) { return step.tokens_per_second(); }},
     {"Peak memory of a rank, GiB", Scale::kFromZero, [](const proto::StepFigures& step) {
        return static_cast<double>(step.peak_bytes()) / 0x1p30;
      }}}};

// Empty unless the devices grow along an axis of something else, and alike in every series.
std::map<int, int64_t> DevicesByX(const SweepPoints& swept) {
  std::map<int, int64_t> devices;
  for (const Point& point : swept.points) {
    if (!point.result || !point.result->has_simulated()) continue;
    if (devices.emplace(point.x, point.devices()).first->second != point.devices()) return {};
  }
  const bool grow = !devices.empty() && devices.begin()->second != devices.rbegin()->second;
  return grow && swept.x_name != kDevicesAxis ? devices : std::map<int, int64_t>();
}

// A named schedule may settle its open keys differently from point to point.
std::string LabelOf(const SweepPoints& swept, const std::string& series) {
  std::set<int> chunks;
  std::set<bool> recomputes;
  for (const Point& point : swept.points) {
    if (point.series != series || !point.result || !point.result->has_chunks()) continue;
    if (!point.NamesSchedule()) continue;
    chunks.insert(point.result->chunks());
    recomputes.insert(point.result->recompute());
  }
  std::vector<std::string> notes;
  if (chunks.size() > 1) {
    notes.push_back(fmt::format("{} to {} chunks", *chunks.begin(), *chunks.rbegin()));
  }
  if (recomputes.contains(true)) {
    notes.emplace_back(recomputes.size() > 1 ? "some recomputing" : "recomputing");
  }
  return notes.empty() ? series : fmt::format("{} ({})", series, fmt::join(notes, ", "));
}

using Steps = std::map<int, const proto::StepFigures*>;  // By x.

// A point that trains is timed by its first seed at its best rate.
Steps StepsOf(const Series& series, bool measured) {
  Steps steps;
  for (const Point* point : series.points) {
    if (point->result &&
        (measured ? point->result->has_measured() : point->result->has_simulated()))
      steps[point->x] = measured ? &point->result->measured() : &point->result->simulated();
    if (const std::optional<Rated> best = BestOf(*point); measured && best && !best->diverged())
      steps[point->x] = &best->first().measured();
  }
  return steps;
}

void AddSpeeds(const SweepPoints& swept, std::span<const Series> all,
               std::initializer_list<bool> kinds, Chart& chart) {
  // A lone rank has no bubble.
  const bool alone =
      std::ranges::all_of(swept.points, [](const Point& point) { return point.ranks_used() == 1; });
  for (const Quantity& quantity : std::span(kQuantities).subspan(alone && swept.trains() ? 1 : 0)) {
    CurvePanel panel = {std::string(quantity.title), swept.x_name, Scale::kValues, quantity.scale};
    for (const auto& [x, devices] : DevicesByX(swept)) {
      if (std::ranges::count(kinds, false) > 0) panel.x_notes[x] = fmt::format("({})", devices);
    }
    if (!panel.x_notes.empty()) panel.x_name += " (devices)";
    for (const Series& series : all) {
      for (const bool measured : kinds) {
        Curve& curve = panel.curves.emplace_back(Curve{series.colour, measured});
        for (const auto& [x, step] : StepsOf(series, measured))
          curve.marks.push_back({1.0 * x, quantity.of(*step)});
      }
    }
    chart.Add(panel);
  }
  chart.EndRow();
}

void AddHours(const SweepPoints& swept, std::span<const Series> all, std::string_view unit,
              Chart& chart) {
  const std::vector<std::string_view> colours = {"#41566b", "#8fb3d1", "#e0793c", "#c8c8c8"};
  std::vector<BarPanel> panels;
  double most = 0;
  bool of_run = false;
  for (const Series& series : all) {
    BarPanel& panel = panels.emplace_back(BarPanel{series.name, swept.x_name, 0, colours});
    for (const Point* point : series.points) {
      const std::optional<DeviceHours> hours = HoursOf(*point);
      if (!hours) continue;
      const double rest = hours->total - hours->arithmetic - hours->recomputation - hours->bubble;
      panel.bars[point->x] = {hours->arithmetic, hours->recomputation, hours->bubble,
                              std::max(rest, 0.0)};
      most = std::max(most, hours->total);
      of_run = hours->of_run;
    }
  }
  if (most == 0) return;
  chart.AddHeading(
      fmt::format("Simulated {}-hours for {}", unit, of_run ? "one run" : "a billion tokens"));
  size_t part = 0;
  for (const char* name : {"arithmetic", "recomputation", "bubble", "optimizer and exchange"})
    chart.AddSwatch(name, colours[part++]);
  for (BarPanel& panel : panels) {
    panel.most = most;
    chart.Add(panel);
  }
}

}  // namespace

SeriesColours ColoursOf(const StudyPoints& listed) {
  SeriesColours colours;
  for (const SweepPoints& swept : listed.sweeps) {
    for (const Point& point : swept.points) {
      // Beyond the palette, hues a golden angle apart never repeat.
      const size_t next = colours.size();
      colours.try_emplace(point.series,
                          next < kColours.size()
                              ? std::string(kColours[next])
                              : fmt::format("hsl({:.1f},65%,{}%)",
                                            std::fmod(137.508 * static_cast<double>(next), 360),
                                            next % 2 == 0 ? 32 : 48));
    }
  }
  return colours;
}

std::string PlotSweep(const SweepPoints& swept, const SeriesColours& colours) {
  std::vector<Series> all;
  for (const Point& point : swept.points) {
    auto series = std::ranges::find(all, point.series, &Series::name);
    if (series == all.end()) series = all.insert(series, {point.series, colours.at(point.series)});
    series->points.push_back(&point);
  }
  bool any_measured = false;
  for (Series& series : all) {
    std::ranges::stable_sort(series.points, {}, &Point::x);
    any_measured |= !StepsOf(series, true).empty();
  }
  Chart chart(swept.sweep.name());
  for (const Series& series : all)
    chart.AddLegend(LabelOf(swept, series.name), series.colour, any_measured);
  if (any_measured) chart.AddLegend("measured", "#777", true);
  if (swept.simulates()) chart.AddLegend("simulated", "#777", false);
  if (swept.trains()) {
    AddQuality(swept, all, chart);
    AddSpeeds(swept, all, {true}, chart);
    if (swept.simulates()) AddSpeeds(swept, all, {false}, chart);
  } else {
    AddSpeeds(swept, all, {false, true}, chart);
  }
  if (swept.cluster) AddHours(swept, all, OnGpu(*swept.cluster) ? "GPU" : "device", chart);
  return chart.Svg();
}

std::string PlotTimeline(const proto::StepFigures& figures, std::string title, double seconds) {
  PictureRow row = {.title = std::move(title), .end = figures.step_seconds()};
  for (const proto::TimedTask& task : figures.tasks()) {
    row.tasks.push_back({task.rank(), task.kind(), {task.start(), task.end()}});
  }
  return DrawTimelines({&row, 1}, {.end = seconds});
}

}  // namespace deeppipe
