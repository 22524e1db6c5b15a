// Divides a step's gradient norm among the layers, and finds the layer in which a value first
// stopped being finite.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace deeppipe {

// Each layer's gradient norm, from the optimizer's sums of squares.
std::vector<double> LayerGradientNorms(const ModelSpec& spec, std::span<const double> squares);

// A collective. Names where a step's gradient stopped being finite: "decoder layer 7's output".
// `bad_microbatch` is one whose loss was not finite, or -1.
std::string FirstAtFault(Engine& engine, const Feed& feed, int bad_microbatch,
                         std::span<const double> squares);

}  // namespace deeppipe
