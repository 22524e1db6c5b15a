// Writes a study's results as a CSV table. Text that the user typed cannot become a formula in it.
#pragma once

#include <string>

#include "study/sweep/points.h"

namespace deeppipe {

std::string StudyCsv(const StudyPoints& listed);

}  // namespace deeppipe
