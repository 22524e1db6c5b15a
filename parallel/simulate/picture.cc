#include "parallel/simulate/picture.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/io/svg.h"

namespace deeppipe {
namespace {

constexpr double kLeft = 56;
constexpr double kRight = svg::kWidth - 24;
constexpr int kTitleHeight = 24;
constexpr int kAxisHeight = 42;
constexpr int kKinds = proto::Action::BW + 1;
constexpr std::array<std::string_view, kKinds + 1> kColours = {"#56b4e9", "#009e73", "#e69f00",
                                                               "#006b4e", "#cccccc"};
constexpr std::array<std::string_view, kKinds + 1> kNames = {"F", "B", "W", "BW", "step's end"};

int RanksOf(const PictureRow& row) {
  int ranks = 1;
  for (const PicturedTask& task : row.tasks) ranks = std::max(ranks, task.rank + 1);
  return ranks;
}

int BarHeight(int ranks) { return std::clamp(256 / ranks, 2, 18); }
int HeightOf(const PictureRow& row) { return RanksOf(row) * BarHeight(RanksOf(row)); }

double LastTaskEnd(const PictureRow& row) {
  double end = 0;
  for (const PicturedTask& task : row.tasks) end = std::max(end, task.span.end);
  return end;
}

// `scale` is in pixels for a unit of time.
std::string DrawRow(const PictureRow& row, int top, double scale) {
  const int ranks = RanksOf(row);
  const int bar = BarHeight(ranks);
  std::array<std::string, kKinds> paths;
  std::string labels;
  // Tasks that are narrower than a pixel save up, and draw one when they have earned it.
  std::vector<std::array<double, kKinds>> saved(ranks);
  for (const auto& [rank, kind, span, label] : row.tasks) {
    double width = span.seconds() * scale;
    if (width < 1) {
      if ((saved[rank][kind % kKinds] += width) < 1) continue;
      saved[rank][kind % kKinds] -= width = 1;
    }
    const double x = kLeft + span.start * scale;
    const double y = top + (rank + 0.5) * bar;
    // A hairline parts tasks that are wide enough to show it.
    paths[kind % kKinds] += fmt::format("M{:.1f} {}h{:.1f}", x, y, width > 3 ? width - 0.6 : width);
    if (label.empty() || bar < 14 || width < std::max(16.0, 6.0 * std::ssize(label))) continue;
    labels += svg::Text(x + width / 2, y + 3.5, label,
                        R"(text-anchor="middle" font-size="10" fill="#fff")");
  }
  std::string picture = svg::Text(kLeft, top - 7, row.title, R"(font-weight="bold")");
  const double last = LastTaskEnd(row);
  picture +=
      fmt::format("<rect x=\"{:.1f}\" y=\"{}\" width=\"{:.1f}\" height=\"{}\" fill=\"{}\"/>\n",
                  kLeft + last * scale, top, std::max(0.0, row.end - last) * scale, ranks * bar,
                  kColours.back());
  for (int kind = 0; kind < kKinds; ++kind) {
    if (paths[kind].empty()) continue;
    picture += fmt::format("<path d=\"{}\" stroke=\"{}\" stroke-width=\"{}\"/>\n", paths[kind],
                           kColours[kind], bar > 3 ? bar - 1 : bar);
  }
  const auto every = static_cast<int>(std::ceil(svg::RoundNumberAbove(14.0 / bar)));
  for (int rank = 0; rank < ranks; rank += every) {
    picture += svg::Text(kLeft - 5, top + (rank + 0.5) * bar + 3.5, fmt::format("rank {}", rank),
                         R"(text-anchor="end" font-size="10")");
  }
  return picture + labels;
}

std::string DrawAxis(const TimeAxis& axis, int top, double scale) {
  const bool in_milliseconds = axis.in_seconds && axis.end < 2;
  const char* unit = in_milliseconds ? " ms" : axis.in_seconds ? " s" : "";
  const double step = svg::RoundNumberAbove(axis.end / 10);
  std::string picture = svg::Line(fmt::format("{0},{1} {2},{1}", kLeft, top, kRight), "#444");
  for (int i = 0; i * step <= axis.end; ++i) {
    const double x = kLeft + i * step * scale;
    picture += svg::Line(fmt::format("{0:.1f},{1} {0:.1f},{2}", x, top, top + 4), "#444");
    picture +=
        svg::Text(x, top + 16, fmt::format("{:g}{}", i * step * (in_milliseconds ? 1e3 : 1), unit),
                  R"(text-anchor="middle")");
  }
  for (int i = 0; i < std::ssize(kNames) - (axis.in_seconds ? 0 : 1); ++i) {
    const double x = kLeft + 56 * i;
    picture += fmt::format("<rect x=\"{}\" y=\"{}\" width=\"10\" height=\"10\" fill=\"{}\"/>\n", x,
                           top + 24, kColours[i]);
    picture += svg::Text(x + 14, top + 33, kNames[i]);
  }
  return picture;
}

}  // namespace

std::string DrawTimelines(std::span<const PictureRow> rows, TimeAxis axis) {
  for (const PictureRow& row : rows) axis.end = std::max({axis.end, row.end, LastTaskEnd(row)});
  if (!(axis.end > 0)) axis.end = 1;
  const double scale = (kRight - kLeft) / axis.end;
  std::string picture;
  int top = 0;
  for (const PictureRow& row : rows) {
    picture += DrawRow(row, top + kTitleHeight, scale);
    top += kTitleHeight + HeightOf(row);
  }
  return fmt::format("{}\n{}{}{}</svg>\n", kPictureMark, svg::Open(top + kAxisHeight), picture,
                     DrawAxis(axis, top + 3, scale));
}

}  // namespace deeppipe
