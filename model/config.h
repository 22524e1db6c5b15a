// Reads the config's keys into a ModelSpec, and checks them.
#pragma once

#include "model/spec/spec.h"
#include "proto/config.pb.h"

namespace deeppipe {

// `train.precision=auto` becomes bf16 if the devices have it natively, and otherwise fp32.
ModelSpec SpecOf(const proto::Config& config, bool native_bf16 = false);

// The width of a head, whether or not the config sets it.
int HeadDim(const proto::ModelConfig& model);

// Checks the rules that span several of the model's keys. Throws UserError.
void CheckModel(const proto::ModelConfig& model);

// The micro-batches that a window is cut into, which is 1 if they hold whole windows.
int WindowSlices(const proto::TrainConfig& train);

}  // namespace deeppipe
