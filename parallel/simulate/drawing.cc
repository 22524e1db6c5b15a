#include "parallel/simulate/drawing.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "parallel/simulate/order_timing.h"

namespace deeppipe {
namespace {

// By kind, for a rank's even chunks and for its odd ones.
constexpr std::array<std::string_view, 2> kLetters = {"FBWD", "fbwd"};
constexpr std::array<std::array<int, 4>, 2> kColours = {{{75, 71, 214, 71}, {153, 151, 223, 151}}};

std::string DrawTask(const Pipeline& pipeline, const Task& task, int width, bool colour) {
  const int parity = task.stage / pipeline.ranks % 2;
  std::string text = fmt::format("{}{}", kLetters[parity][task.kind],
                                 LabelOf(task.microbatch, pipeline.run_length));
  if (std::ssize(text) > width) text.assign(width, text.front());
  text.resize(width, colour ? ' ' : '-');
  return colour ? fmt::format("\x1b[30;48;5;{}m{}\x1b[0m", kColours[parity][task.kind], text)
                : text;
}

// The shortest task gets room for its label, if the line has that much.
double ColumnsPerSecond(const OrderTiming& timing, const Pipeline& pipeline, int columns) {
  double shortest = timing.makespan;
  for (const std::vector<Span>& spans : timing.spans) {
    for (const Span& span : spans) {
      if (span.seconds() > 0) shortest = std::min(shortest, span.seconds());
    }
  }
  const auto label =
      static_cast<double>(1 + LabelOf(pipeline.microbatches - 1, pipeline.run_length).size());
  if ((label + 1) * timing.makespan <= columns * shortest) return (label + 1) / shortest;
  return std::min(label / shortest, columns / timing.makespan);
}

}  // namespace

std::string DrawOrder(const Pipeline& pipeline, const Order& order, const DrawingStyle& style) {
  const OrderTiming timing = TimeOrder(pipeline, order);
  const int digits = static_cast<int>(std::to_string(pipeline.ranks - 1).size());
  const int room = std::max(10, style.columns - digits - static_cast<int>(sizeof("rank ")));
  const double scale = ColumnsPerSecond(timing, pipeline, room);
  const auto column = [&](double time) { return static_cast<int>(std::lround(time * scale)); };
  std::string text;
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    text += fmt::format("rank {:>{}} ", rank, digits);
    int drawn = 0;
    for (size_t i = 0; i < order[rank].size(); ++i) {
      const int first = column(timing.spans[rank][i].start);
      const int end = column(timing.spans[rank][i].end);
      if (end == first) continue;
      const Task& task = order[rank][i];
      text.append(first - drawn, '.');
      text += DrawTask(pipeline, task, end - first, style.colour);
      drawn = end;
    }
    text.append(column(timing.makespan) - drawn, '.');
    text += '\n';
  }
  text += "\nF forward, B input gradient, W weight gradient, D both at once, . idle.\n";
  if (pipeline.stage_count() > pipeline.ranks) text += "Every second chunk is in lower case.\n";
  if (pipeline.run_length > 1) text += "1.2 is slice 2 of window 1, and both count from 0.\n";
  return text;
}

}  // namespace deeppipe
