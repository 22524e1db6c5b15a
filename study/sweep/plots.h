// Draws a study's pictures as SVG, which can be saved as a file or placed in a page.
#pragma once

#include <map>
#include <string>

#include "study/sweep/points.h"

namespace deeppipe {

// A series has one colour in all of a study's plots, and no other series has it.
using SeriesColours = std::map<std::string, std::string>;
SeriesColours ColoursOf(const StudyPoints& listed);

// Bubble, throughput and memory. Measured points are filled, on solid lines; simulated ones are
// hollow, on dashed lines.
std::string PlotSweep(const SweepPoints& swept, const SeriesColours& colours);

// A row for each rank, over `seconds`.
std::string PlotTimeline(const proto::StepFigures& figures, std::string title, double seconds);

// "950", "12.5k" or "3.2M"
std::string Abbreviated(double value);

}  // namespace deeppipe
