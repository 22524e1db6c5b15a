// Writes a study's results as a CSV table and as an HTML page. Text that the user typed cannot
// become a formula or markup in either.
#pragma once

#include <string>

#include "study/sweep/points.h"

namespace deeppipe {

// A row for each point's simulation, and another for its measurement.
std::string StudyCsv(const StudyPoints& listed);

// It has no script, and loads nothing.
std::string StudyHtml(const StudyPoints& listed);

}  // namespace deeppipe
