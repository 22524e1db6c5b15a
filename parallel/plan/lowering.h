// Turns an order of forward and backward passes into a full plan, by adding the transfers between
// ranks and giving each pass its memory.
#pragma once

#include <string_view>

#include "parallel/plan/pipeline.h"
#include "parallel/plan/sequence.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// The order must be valid. Every rank lists its transfers in one global sequence, that of their
// simulated send times. Each action then waits only for earlier ones, so the plan cannot deadlock,
// even if no send is buffered and each rank moves one message at a time.
proto::Plan Lower(const Pipeline& pipeline, const Order& order, std::string_view schedule);

}  // namespace deeppipe
