// Draws a study's pictures as SVG, which can be saved as a file or placed in a page.
#pragma once

#include <map>
#include <string>

#include "study/sweep/points.h"

namespace deeppipe {

// A series has one colour in all of a study's plots, and no other series has it.
using SeriesColours = std::map<std::string, std::string>;
SeriesColours ColoursOf(const StudyPoints& listed);

// Its quality if it trains, then its bubble, throughput and memory, and its hours on a cluster.
std::string PlotSweep(const SweepPoints& swept, const SeriesColours& colours);

// A row for each rank, over `seconds`.
std::string PlotTimeline(const proto::StepFigures& figures, std::string title, double seconds);

}  // namespace deeppipe
