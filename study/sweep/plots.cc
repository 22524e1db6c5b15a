#include "study/sweep/plots.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

namespace deeppipe {
namespace {

// Okabe and Ito's palette, which colour-blind readers can tell apart.
constexpr std::array<std::string_view, 7> kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                                      "#e69f00", "#56b4e9", "#000000"};
constexpr int kWidth = 990;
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
  int series = 0;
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

// The next of 1, 2, 5, 10, 20 and so on.
double RoundNumberAbove(double value) {
  const double power = std::pow(10, std::floor(std::log10(value)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= value * (1 - 1e-9)) return factor * power;
  }
  return 10 * power;
}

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

std::string Open(int height) {
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}" )"
      R"(font-family="sans-serif" font-size="12"><rect width="{0}" height="{1}" fill="#fff"/>)"
      "\n",
      kWidth, height);
}

std::string Text(double x, double y, std::string_view text, std::string_view attributes = "") {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" {}>{}</text>\n", x, y, attributes,
                     Escaped(text));
}

std::string Line(std::string_view points, std::string_view colour, bool dashed) {
  return fmt::format(
      "<polyline points=\"{}\" fill=\"none\" stroke=\"{}\" stroke-width=\"1.5\"{}/>\n", points,
      colour, dashed ? R"( stroke-dasharray="4 3")" : "");
}

std::string Marker(double x, double y, std::string_view colour, bool measured) {
  return fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"{}\" fill=\"{}\" stroke=\"{}\"/>\n",
                     x, y, measured ? 3 : 4, measured ? colour : "none", colour);
}

std::string Panel(const Quantity& quantity, const std::vector<Curve>& curves,
                  std::string_view x_name) {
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
  double labelled = 0;
  for (const double tick : xs) {
    const double x = across.Place(tick, kLeft, kRight);
    if (x < labelled + kLabelWidth) continue;
    svg += Text(labelled = x, kBottom + 17, fmt::format("{}", tick), R"(text-anchor="middle")");
  }
  svg += Text((kLeft + kRight) / 2, kBottom + 34, x_name, R"(text-anchor="middle")");
  for (const Curve& curve : curves) {
    const std::string_view colour = kColours[curve.series % kColours.size()];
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
  int y_ = static_cast<int>(kBottom) + 54;
};

}  // namespace

std::string Escaped(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (std::string_view("<>&\"'").find(letter) != std::string_view::npos) {
      escaped += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      // XML has no way to write most control characters.
      escaped += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return escaped;
}

std::string Abbreviated(double value) {
  constexpr std::array<std::string_view, 5> kSuffixes = {"", "k", "M", "B", "T"};
  size_t suffix = 0;
  for (; value >= 999.5 && suffix + 1 < kSuffixes.size(); ++suffix) value /= 1000;
  return fmt::format("{:.3g}{}", value, kSuffixes[suffix]);
}

std::string PlotSweep(const SweepPoints& swept) {
  std::vector<std::string> names;
  std::vector<Curve> curves;  // For each series: simulated, then measured.
  bool any_measured = false;
  for (const Point& point : swept.points) {
    const auto series = static_cast<int>(std::ranges::find(names, point.series) - names.begin());
    if (series == std::ssize(names)) {
      names.push_back(point.series);
      curves.insert(curves.end(), {{series, false}, {series, true}});
    }
    if (!point.result || !point.result->has_simulated()) continue;
    curves[2 * series].steps[point.x] = &point.result->simulated();
    if (!point.result->has_measured()) continue;
    curves[2 * series + 1].steps[point.x] = &point.result->measured();
    any_measured = true;
  }
  Legend legend;
  for (size_t i = 0; i < names.size(); ++i) {
    legend.Add(names[i], kColours[i % kColours.size()], any_measured);
  }
  if (any_measured) legend.Add("measured", "#777", true);
  legend.Add("simulated", "#777", false);
  std::string svg = Open(legend.bottom()) +
                    Text(kLeft, 22, swept.sweep.name(), R"(font-size="15" font-weight="bold")");
  for (size_t i = 0; i < kQuantities.size(); ++i) {
    svg += fmt::format("<g transform=\"translate({})\">\n{}</g>\n",
                       kPanelWidth * static_cast<double>(i),
                       Panel(kQuantities[i], curves, swept.x_name));
  }
  return svg + legend.svg() + "</svg>\n";
}

std::string PlotTimeline(const proto::StepFigures& figures, double seconds) {
  constexpr std::array<std::string_view, 4> kByKind = {"#56b4e9", "#009e73", "#e69f00", "#006b4e"};
  int ranks = 1;
  for (const proto::TimedTask& task : figures.tasks()) ranks = std::max(ranks, task.rank() + 1);
  const int row = std::clamp(160 / ranks, 3, 18);
  const double scale = kWidth / seconds;
  std::array<std::string, kByKind.size()> paths;
  for (const proto::TimedTask& task : figures.tasks()) {
    const double width = (task.end() - task.start()) * scale;
    // A hairline parts tasks that are wide enough to show it.
    paths[task.kind() % paths.size()] +=
        fmt::format("M{:.1f} {}h{:.1f}", task.start() * scale, (task.rank() + 0.5) * row,
                    width > 3 ? width - 0.5 : width);
  }
  std::string svg = Open(ranks * row);
  for (size_t kind = 0; kind < paths.size(); ++kind) {
    svg += fmt::format("<path d=\"{}\" stroke=\"{}\" stroke-width=\"{}\"/>\n", paths[kind],
                       kByKind[kind], row - 1);
  }
  return svg + fmt::format("<path d=\"M{:.1f} 0v{}\" stroke=\"#000\"/></svg>\n",
                           figures.step_seconds() * scale, ranks * row);
}

}  // namespace deeppipe
