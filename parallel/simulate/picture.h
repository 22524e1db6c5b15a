// Draws steps' timelines as SVG, with a bar for each rank.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/plan/pipeline.h"

namespace deeppipe {

inline constexpr std::string_view kPictureMark = "<!-- A deeppipe timeline. -->";

struct PicturedTask {
  int rank = 0;
  proto::Action::Kind kind = proto::Action::F;
  Span span;
  std::string label;  // Its micro-batch, if that is known. It is shown where there is room.
};

struct PictureRow {
  std::string title;
  std::vector<PicturedTask> tasks;  // Each rank's in order of time.
  double end = 0;                   // Of the step. After the last task comes the optimizer.
};

struct TimeAxis {
  double end = 0;  // It is at least as long as every row.
  bool in_seconds = true;
};

// The rows lie one above another, on one axis. A plan of any size gives a picture of bounded size.
std::string DrawTimelines(std::span<const PictureRow> rows, TimeAxis axis);

}  // namespace deeppipe
