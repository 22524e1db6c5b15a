// Writes a study's results as an HTML page. Text that the user typed cannot become markup in it.
#pragma once

#include <string>

#include "study/sweep/points.h"

namespace deeppipe {

// It has no script, and loads nothing.
std::string StudyHtml(const StudyPoints& listed);

}  // namespace deeppipe
