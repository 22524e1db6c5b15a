// Gives a job its first weights, which are new, or another run's, or its own checkpoint's.
#pragma once

#include "engine/engine.h"
#include "engine/input.h"
#include "train/optimizer/optimizer.h"

namespace deeppipe {

// A collective. Returns where the run stands.
proto::Progress LoadStartingWeights(Engine& engine, Optimizer& optimizer,
                                    const StartingPoint& start, const proto::TrainConfig& train);

}  // namespace deeppipe
