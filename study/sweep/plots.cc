#include "study/sweep/plots.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "parallel/simulate/picture.h"
#include "runtime/io/svg.h"

namespace deeppipe {
namespace {

using svg::kWidth;
using svg::Line;
using svg::RoundNumberAbove;
using svg::Text;

// Okabe and Ito's palette, which colour-blind readers can tell apart.
constexpr std::array<std::string_view, 7> kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                                      "#e69f00", "#56b4e9", "#000000"};
constexpr double kPanelWidth = 330;
constexpr double kLeft = 50;
constexpr double kRight = 312;
constexpr double kTop = 58;
constexpr double kBottom = 250;

struct Quantity {
  std::string_view title;
  bool logarithmic;
  double (*of)(const proto::StepFigures&);
};

constexpr std::array<Quantity, 3> kQuantities = {
    {{"Bubble, %", false, [](const proto::StepFigures& step) { return 100 * step.bubble(); }},
     {"Target tokens a second", true,
      [](const proto::StepFigures& step) { return step.tokens_per_second(); }},
     {"Peak memory of a rank, GiB", false, [](const proto::StepFigures& step) {
        return static_cast<double>(step.peak_bytes()) / 0x1p30;
      }}}};

struct Curve {
  std::string colour;
  bool measured = false;
  std::map<int, const proto::StepFigures*> steps;  // By x.
};

struct Axis {
  double low = 0;
  double high = 1;
  bool logarithmic = false;
  std::vector<double> ticks;

  double Place(double value, double from, double to) const {
    return std::lerp(
        from, to,
        logarithmic ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low));
  }
};

// A logarithmic axis is worth having only over a wide range.
Axis AxisFor(const std::set<double>& values, bool may_be_logarithmic) {
  const double least = *values.begin();
  const double most = std::max(*values.rbegin(), 1e-3);
  Axis axis = {.logarithmic = may_be_logarithmic && least > 0 && most > 8 * least};
  if (axis.logarithmic) {
    const double growth = most > 300 * least ? 9 : 1.5;
    for (double tick = RoundNumberAbove(least / 2.5); axis.high < most || axis.ticks.empty();
         tick = RoundNumberAbove(growth * tick)) {
      axis.ticks.push_back(axis.high = tick);
    }
    axis.low = axis.ticks.front();
    return axis;
  }
  const double step = RoundNumberAbove(most / 5);
  for (int i = 0; (i - 1) * step < most; ++i) axis.ticks.push_back(axis.high = i * step);
  return axis;
}

std::string Marker(double x, double y, std::string_view colour, bool measured) {
  return fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"{}\" fill=\"{}\" stroke=\"{}\"/>\n",
                     x, y, measured ? 3 : 4, measured ? colour : "none", colour);
}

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

std::string Panel(const Quantity& quantity, const std::vector<Curve>& curves,
                  const SweepPoints& swept) {
  std::set<double> xs;
  std::set<double> ys;
  for (const Curve& curve : curves) {
    for (const auto& [x, step] : curve.steps) {
      xs.insert(x);
      ys.insert(quantity.of(*step));
    }
  }
  if (xs.empty()) return "";
  const Axis across = {*xs.begin() / 1.2, *xs.rbegin() * 1.2, true};
  const Axis up = AxisFor(ys, quantity.logarithmic);
  std::string svg = Text(kLeft, kTop - 12, quantity.title, R"(font-weight="bold")");
  for (const double tick : up.ticks) {
    const double y = up.Place(tick, kBottom, kTop);
    svg += Line(fmt::format("{0},{1:.1f} {2},{1:.1f}", kLeft, y, kRight), "#e4e4e4", false);
    svg += Text(kLeft - 6, y + 4, Abbreviated(tick), R"(text-anchor="end")");
  }
  constexpr double kLabelWidth = 30;
  const std::map<int, int64_t> devices = DevicesByX(swept);
  double labelled = 0;
  for (const double tick : xs) {
    const double x = across.Place(tick, kLeft, kRight);
    if (x < labelled + kLabelWidth) continue;
    svg += Text(labelled = x, kBottom + 17, fmt::format("{}", tick), R"(text-anchor="middle")");
    if (devices.empty()) continue;
    svg += Text(x, kBottom + 31, fmt::format("({})", devices.at(static_cast<int>(tick))),
                R"(text-anchor="middle" fill="#666")");
  }
  svg += Text((kLeft + kRight) / 2, kBottom + (devices.empty() ? 34 : 47),
              swept.x_name + (devices.empty() ? "" : " (devices)"), R"(text-anchor="middle")");
  for (const Curve& curve : curves) {
    const std::string_view colour = curve.colour;
    std::string points;
    for (const auto& [at, step] : curve.steps) {
      const double x = across.Place(at, kLeft, kRight);
      const double y = up.Place(quantity.of(*step), kBottom, kTop);
      points += fmt::format("{:.1f},{:.1f} ", x, y);
      svg += Marker(x, y, colour, curve.measured);
    }
    if (!points.empty()) svg += Line(points, colour, !curve.measured);
  }
  return svg;
}

// Lays its entries out in rows.
class Legend {
 public:
  void Add(std::string_view label, std::string_view colour, bool measured) {
    const double width = 56 + 7.0 * static_cast<double>(label.size());
    if (x_ + width > kWidth && x_ > kLeft) {
      x_ = kLeft;
      y_ += 20;
    }
    svg_ += Line(fmt::format("{0},{1} {2},{1}", x_, y_, x_ + 28), colour, !measured) +
            Marker(x_ + 14, y_, colour, measured) + Text(x_ + 34, y_ + 4, label);
    x_ += width;
  }
  const std::string& svg() const { return svg_; }
  int bottom() const { return y_ + 16; }

 private:
  std::string svg_;
  double x_ = kLeft;
  int y_ = static_cast<int>(kBottom) + 68;
};

}  // namespace

std::string Abbreviated(double value) {
  constexpr std::array<std::string_view, 5> kSuffixes = {"", "k", "M", "B", "T"};
  size_t suffix = 0;
  for (; value >= 999.5 && suffix + 1 < kSuffixes.size(); ++suffix) value /= 1000;
  return fmt::format("{:.3g}{}", value, kSuffixes[suffix]);
}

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
  std::vector<std::string> names;
  std::vector<Curve> curves;  // For each series: simulated, then measured.
  bool any_measured = false;
  for (const Point& point : swept.points) {
    const auto series = static_cast<int>(std::ranges::find(names, point.series) - names.begin());
    if (series == std::ssize(names)) {
      names.push_back(point.series);
      curves.insert(curves.end(),
                    {{colours.at(point.series), false}, {colours.at(point.series), true}});
    }
    if (!point.result || !point.result->has_simulated()) continue;
    curves[2 * series].steps[point.x] = &point.result->simulated();
    if (!point.result->has_measured()) continue;
    curves[2 * series + 1].steps[point.x] = &point.result->measured();
    any_measured = true;
  }
  Legend legend;
  for (const std::string& name : names) {
    legend.Add(LabelOf(swept, name), colours.at(name), any_measured);
  }
  if (any_measured) legend.Add("measured", "#777", true);
  legend.Add("simulated", "#777", false);
  std::string svg = svg::Open(legend.bottom()) +
                    Text(kLeft, 22, swept.sweep.name(), R"(font-size="15" font-weight="bold")");
  for (size_t i = 0; i < kQuantities.size(); ++i) {
    svg += fmt::format("<g transform=\"translate({})\">\n{}</g>\n",
                       kPanelWidth * static_cast<double>(i), Panel(kQuantities[i], curves, swept));
  }
  return svg + legend.svg() + "</svg>\n";
}

std::string PlotTimeline(const proto::StepFigures& figures, std::string title, double seconds) {
  PictureRow row = {.title = std::move(title), .end = figures.step_seconds()};
  for (const proto::TimedTask& task : figures.tasks()) {
    row.tasks.push_back({task.rank(), task.kind(), {task.start(), task.end()}});
  }
  return DrawTimelines({&row, 1}, {.end = seconds});
}

}  // namespace deeppipe
