// A micro-batch, which is a few whole sentence pairs with their tokens laid end to end.
#pragma once

#include <vector>

#include "data/examples.h"

namespace deeppipe {

struct Microbatch {
  Example tokens;                       // Every pair's source, and every pair's target.
  std::vector<ExampleLengths> lengths;  // Of each pair.
};

}  // namespace deeppipe
