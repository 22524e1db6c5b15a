// Starts a run from another run's weights, which may be those of a shallower model.
#pragma once

#include "engine/weights.h"
#include "store/checkpoint.h"

namespace deeppipe {

// A stack grows from N layers to M as `train.growth` says.
//
// Under `fresh`, layer i becomes layer (i + 1) M / N - 1. So the last stays last, and each old
// layer follows the fresh ones that were added for it. Where the scheme allows, those are the
// identity.
//
// Under `copy`, the stack is as few runs of consecutive old layers as can fill it. The first run
// begins with the first old layer, and the last ends with the last.
//
// The seed fixes the fresh layers and the embeddings of new tags. A token that is added to a model
// of token files starts as the mean of the old ones, so that it takes little of their probability.
void StartFrom(CheckpointReader& checkpoint, const ModelSpec& spec, const proto::TrainConfig& train,
               Weights& weights);

}  // namespace deeppipe
