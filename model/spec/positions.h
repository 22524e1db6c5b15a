// The constant table that tells a model where in its sequence each token stands.
#pragma once

#include <vector>

#include "model/spec/spec.h"

namespace deeppipe {

inline int PositionWidth(const ModelSpec& spec) {
  return spec.block.rotary ? spec.head_dim : spec.hidden;
}

// A row for each place of a window. It has the sinusoids to add to an
// embedding, or else the angles of a head as RotateArgs wants them.
std::vector<float> PositionTable(const ModelSpec& spec);

}  // namespace deeppipe
