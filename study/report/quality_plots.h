// Draws how well a sweep's models have learnt.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "study/report/chart.h"
#include "study/sweep/points.h"

namespace deeppipe {

// The points of a sweep that make one line.
struct Series {
  std::string name;
  std::string colour;
  std::vector<const Point*> points;  // From the lowest x.
};

// The loss at the best rate against the sweep's axis, the arithmetic and the time. Then, at up to
// three places on that axis, the loss against the rate, and without each span of layers.
void AddQuality(const SweepPoints& swept, std::span<const Series> all, Chart& chart);

}  // namespace deeppipe
