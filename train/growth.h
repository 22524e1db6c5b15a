// Starts a run from another run's weights, which may be those of a shallower model.
#pragma once

#include <cstdint>

#include "engine/weights.h"
#include "store/checkpoint.h"

namespace deeppipe {

// Of N old layers in a stack of M, layer i becomes layer (i + 1) M / N - 1. So the last stays last,
// and each old layer follows the fresh ones that were added for it. The seed fixes those, and
// also the embeddings of new tags. Under Pre-LN and ReZero, a fresh layer is the identity.
void StartFrom(CheckpointReader& checkpoint, const ModelSpec& spec, uint64_t seed,
               Weights& weights);

}  // namespace deeppipe
