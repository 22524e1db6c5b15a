// Draws a study's pictures as SVG, which can be saved as a file or placed in a page.
#pragma once

#include <string>
#include <string_view>

#include "study/sweep/points.h"

namespace deeppipe {

// Bubble, throughput and memory. Measured points are filled, on solid lines; simulated ones are
// hollow, on dashed lines.
std::string PlotSweep(const SweepPoints& swept);

// A row for each rank, over `seconds`.
std::string PlotTimeline(const proto::StepFigures& figures, double seconds);

// For the text or an attribute of HTML or SVG.
std::string Escaped(std::string_view text);

// "950", "12.5k" or "3.2M"
std::string Abbreviated(double value);

}  // namespace deeppipe
