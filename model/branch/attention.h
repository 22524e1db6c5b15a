// The two attention branches. One attends within a stack, and the other to the encoder's output.
#pragma once

#include <memory>

#include "model/branch/branch.h"

namespace deeppipe {

std::unique_ptr<Branch> MakeSelfAttention(const SublayerPlace& place);
std::unique_ptr<Branch> MakeCrossAttention(const SublayerPlace& place);

}  // namespace deeppipe
