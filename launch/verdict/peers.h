// Times PyTorch on the verdict's models, through tools/benchmarks/gpu_peer.py.
#pragma once

#include <string_view>

#include "launch/verdict/report.h"
#include "launch/verdict/shape.h"

namespace deeppipe::verdict {

// Adds each peer's speed, and our ratios to the best one and to torchscale. A peer that is missing,
// fails or runs out of time is named, and fails nothing.
void AddPeers(Jobs& jobs, std::string_view part, const Shape& shape, double our_tokens,
              Finding& finding);

}  // namespace deeppipe::verdict
