// The table that says which code each value of `model.norm` and `model.activation` stands for.
#pragma once

#include <memory>

#include "model/branch/branch.h"
#include "model/residual/scheme.h"

namespace deeppipe {

// `depth` is that of the whole model.
ResidualScheme SchemeOf(proto::ModelConfig::Norm norm, Stack stack, Depth depth);

// The feed-forward branch that the spec's activation asks for.
std::unique_ptr<Branch> MakeFeedForward(const SublayerPlace& place);

}  // namespace deeppipe
