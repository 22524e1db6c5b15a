// Draws a schedule as text, with one row for each rank.
#pragma once

#include <string>

#include "parallel/plan/pipeline.h"

namespace deeppipe {

struct DrawingStyle {
  int columns = 100;  // The most that a line may take.
  bool colour = false;
};

// A line for each rank, with time running to the right, and a legend.
std::string DrawOrder(const Pipeline& pipeline, const Order& order, const DrawingStyle& style);

}  // namespace deeppipe
