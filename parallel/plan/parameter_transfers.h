// Adds the transfers that move parameters and their gradients: between replicas, and between the
// owners of the tied parameter and the ranks that use all of it.
#pragma once

#include "parallel/plan/pipeline.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// Adds a group for each ring, in which a rank sends a part of the stage to every other replica of
// the ring, and receives one from each. All replicas reach it at the same point of the same list.
void AddExchange(int replicas, int stage, proto::Action::Payload payload, Actions& actions);

// Adds all that follows the pipeline's passes. The gradients of stages that own no part of the tied
// parameter must have been exchanged already.
void AddClosingTransfers(const Pipeline& pipeline, proto::Plan& plan);

}  // namespace deeppipe
