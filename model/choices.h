// The table that says which code each value of `model.block`, `model.norm` and `model.activation`
// stands for.
#pragma once

#include <memory>

#include "model/branch/branch.h"
#include "model/spec/scheme.h"

namespace deeppipe {

BlockTraits TraitsOf(const proto::ModelConfig& model);

// A stack that the model lacks gets an empty one.
ResidualScheme SchemeOf(const proto::ModelConfig& model, Stack stack);

// The feed-forward branch that the spec's block and activation ask for.
std::unique_ptr<Branch> MakeFeedForward(const SublayerPlace& place);

}  // namespace deeppipe
