// How the vocabulary's tables start, and the gain of the norm that feeds the head.
#pragma once

#include "model/spec/spec.h"

namespace deeppipe {

struct HeadStart {
  double input_deviation = 0;  // Of the embeddings, unless they are shared with the head.
  double head_deviation = 0;
  double gain = 1;
  bool alternates = false;  // Whether every second element of the gain is negative.
};

HeadStart HeadStartOf(const ModelSpec& spec);

}  // namespace deeppipe
