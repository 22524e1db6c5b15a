#include "study/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "runtime/io/svg.h"

namespace deeppipe {
namespace {

using svg::Line;
using svg::RoundNumberAbove;
using svg::Text;

constexpr double kPanelWidth = 330;
constexpr int kPanelHeight = 280;
constexpr int kLegendHeight = 20;
constexpr double kLeft = 50;
constexpr double kRight = 312;
constexpr double kTop = 34;
constexpr double kBottom = 226;
constexpr std::string_view kCentred = R"(text-anchor="middle")";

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

Axis EvenAxis(double least, double most) {
  const double step = RoundNumberAbove(std::max(most - least, 1e-3) / 6);
  const double first = std::floor(least / step);
  Axis axis = {.low = first * step};
  for (int i = 0; i < 2 || axis.high < most; ++i)
    axis.ticks.push_back(axis.high = (first + i) * step);
  return axis;
}

Axis AxisFor(const std::set<double>& values, Scale scale) {
  const double least = *values.begin();
  const double most = *values.rbegin();
  if (scale == Scale::kFitted) return EvenAxis(least, most);
  if (scale == Scale::kValues && least > 0)
    return {least / 1.2, most * 1.2, true, {values.begin(), values.end()}};
  if (scale != Scale::kRatios || least <= 0 || most <= 8 * least)
    return EvenAxis(std::min(least, 0.0), most);
  Axis axis = {.logarithmic = true};
  const bool decades = most > 50 * least;
  for (double tick = decades ? std::pow(10, std::floor(std::log10(least)))
                             : RoundNumberAbove(least / 2.5);
       axis.ticks.empty() || axis.high < most;
       tick = RoundNumberAbove((decades ? 9 : 1.5) * tick)) {
    axis.ticks.push_back(axis.high = tick);
  }
  axis.low = axis.ticks.front();
  return axis;
}

std::string Marker(double x, double y, std::string_view colour, bool measured) {
  return fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"{}\" fill=\"{}\" stroke=\"{}\"/>\n",
                     x, y, measured ? 3 : 4, measured ? colour : "none", colour);
}

std::string Rectangle(double x, double y, double width, double height, std::string_view colour) {
  return fmt::format(
      "<rect x=\"{:.1f}\" y=\"{:.1f}\" width=\"{:.1f}\" height=\"{:.1f}\" fill=\"{}\"/>\n", x, y,
      width, height, colour);
}

std::string Frame(std::string_view title, const Axis& up) {
  std::string svg = Text(kLeft, kTop - 14, title, R"(font-weight="bold")");
  for (const double tick : up.ticks) {
    const double y = up.Place(tick, kBottom, kTop);
    svg += Line(fmt::format("{0},{1:.1f} {2},{1:.1f}", kLeft, y, kRight), "#e4e4e4", false);
    svg += Text(kLeft - 6, y + 4,
                std::abs(tick) < 1000 ? fmt::format("{:.5g}", tick) : Abbreviated(tick),
                R"(text-anchor="end")");
  }
  return svg;
}

std::string LabelsAcross(const CurvePanel& panel, const Axis& across) {
  std::string svg;
  double taken = 0;
  for (const double tick : across.ticks) {
    const std::string label =
        panel.x_scale == Scale::kValues ? fmt::format("{:g}", tick) : Abbreviated(tick);
    const double x = across.Place(tick, kLeft, kRight);
    const double half = 2 + 3.5 * static_cast<double>(label.size());
    if (x - half < taken) continue;
    taken = x + half;
    svg += Text(x, kBottom + 17, label, kCentred);
    if (!panel.x_notes.contains(tick)) continue;
    svg += Text(x, kBottom + 31, panel.x_notes.at(tick), R"(text-anchor="middle" fill="#666")");
  }
  return svg + Text((kLeft + kRight) / 2, kBottom + (panel.x_notes.empty() ? 34 : 47), panel.x_name,
                    kCentred);
}

}  // namespace

void Chart::AddHeading(std::string_view text) {
  EndRow();
  svg_ += Text(kLeft, y_ + 22, text, R"(font-size="15" font-weight="bold")");
  y_ += 32;
}

void Chart::EndRow() {
  y_ += std::exchange(row_height_, 0);
  x_ = 0;
}

double Chart::PlaceEntry(std::string_view label) {
  const double width = 56 + 7.0 * static_cast<double>(label.size());
  if (row_height_ != kLegendHeight || kLeft + x_ + width > svg::kWidth) EndRow();
  row_height_ = kLegendHeight;
  return kLeft + std::exchange(x_, x_ + width);
}

void Chart::PlacePanel(const std::string& svg) {
  if (row_height_ != kPanelHeight || x_ + kPanelWidth > svg::kWidth) EndRow();
  row_height_ = kPanelHeight;
  svg_ += fmt::format("<g transform=\"translate({},{})\">\n{}</g>\n", x_, y_, svg);
  x_ += kPanelWidth;
}

void Chart::AddLegend(std::string_view label, std::string_view colour, bool measured) {
  const double x = PlaceEntry(label);
  const double y = y_ + 10;
  svg_ += Line(fmt::format("{0},{1} {2},{1}", x, y, x + 28), colour, !measured) +
          Marker(x + 14, y, colour, measured) + Text(x + 34, y + 4, label);
}

void Chart::AddSwatch(std::string_view label, std::string_view colour) {
  const double x = PlaceEntry(label);
  svg_ += Rectangle(x, y_ + 4, 28, 12, colour) + Text(x + 34, y_ + 14, label);
}

void Chart::Add(const CurvePanel& panel) {
  std::set<double> xs;
  std::set<double> ys;
  bool has_bars = false;
  for (const Curve& curve : panel.curves) {
    for (const Curve::Mark& mark : curve.marks) {
      xs.insert(mark.x);
      ys.insert({mark.low, mark.high});
      has_bars |= mark.low < mark.high;
    }
  }
  if (xs.empty()) return;
  const Axis across = AxisFor(xs, panel.x_scale);
  const Axis up = AxisFor(ys, panel.y_scale);
  std::string svg = Frame(panel.title, up) + LabelsAcross(panel, across);
  // Bars at the same tick stand side by side, so that none hides another.
  const auto count = static_cast<double>(panel.curves.size());
  const double apart = has_bars && panel.x_scale == Scale::kValues ? std::min(3.0, 18 / count) : 0;
  double shift = -apart * (count - 1) / 2;
  for (const Curve& curve : panel.curves) {
    std::string points;
    for (const Curve::Mark& mark : curve.marks) {
      const double x = across.Place(mark.x, kLeft, kRight) + shift;
      const auto at = [&](double y) {
        return fmt::format("{:.1f},{:.1f} ", x, up.Place(y, kBottom, kTop));
      };
      points += at(mark.y);
      if (mark.low < mark.high) svg += Line(at(mark.low) + at(mark.high), curve.colour);
      svg += Marker(x, up.Place(mark.y, kBottom, kTop), curve.colour, curve.measured);
    }
    if (!points.empty()) svg += Line(points, curve.colour, !curve.measured);
    shift += apart;
  }
  PlacePanel(svg);
}

void Chart::Add(const BarPanel& panel) {
  if (panel.bars.empty()) return;
  const Axis up = EvenAxis(0, 1.05 * panel.most);
  std::string svg =
      Frame(panel.title, up) + Text((kLeft + kRight) / 2, kBottom + 34, panel.x_name, kCentred);
  const double pitch = (kRight - kLeft) / static_cast<double>(panel.bars.size());
  const double width = std::min(40.0, 0.7 * pitch);
  double x = kLeft + pitch / 2;
  for (const auto& [at, parts] : panel.bars) {
    double sum = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      const double bottom = up.Place(sum, kBottom, kTop);
      const double top = up.Place(sum += parts[i], kBottom, kTop);
      svg += Rectangle(x - width / 2, top, width, bottom - top, panel.colours[i]);
    }
    svg += Text(x, kBottom + 17, std::to_string(at), kCentred) +
           Text(x, up.Place(sum, kBottom, kTop) - 4, Abbreviated(sum), kCentred);
    x += pitch;
  }
  PlacePanel(svg);
}

std::string Chart::Svg() {
  EndRow();
  return svg::Open(y_ + 4) + svg_ + "</svg>\n";
}

std::string Abbreviated(double value) {
  constexpr std::array<std::string_view, 9> kSuffixes = {"",  "k", "M", "B", "T",
                                                         "P", "E", "Z", "Y"};
  size_t suffix = 0;
  for (; value >= 999.5 && suffix + 1 < kSuffixes.size(); ++suffix) value /= 1000;
  return fmt::format("{:.3g}{}", value, kSuffixes[suffix]);
}

}  // namespace deeppipe
