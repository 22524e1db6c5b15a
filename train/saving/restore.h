// Loads a rank's weights and its share of the moments from a checkpoint, for a resume.
#pragma once

#include "engine/weights.h"
#include "store/checkpoint.h"
#include "train/optimizer/optimizer.h"

namespace deeppipe {

void LoadState(CheckpointReader& checkpoint, Backend& backend, Weights& weights,
               Optimizer& optimizer);

}  // namespace deeppipe
