// The table that says which code each value of `model.block`, `model.norm` and `model.activation`
// stands for.
#pragma once

#include <memory>

#include "model/branch/branch.h"
#include "model/spec/scheme.h"

namespace deeppipe {

BlockTraits TraitsOf(const proto::ModelConfig& model);

// `depth` is that of the whole model.
ResidualScheme SchemeOf(proto::ModelConfig::Norm norm, Stack stack, Depth depth);

// The feed-forward branch that the spec's block and activation ask for.
std::unique_ptr<Branch> MakeFeedForward(const SublayerPlace& place);

}  // namespace deeppipe
