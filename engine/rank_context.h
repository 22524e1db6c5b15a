// What one rank computes and communicates with, and where it stands among the job's other ranks.
#pragma once

#include "engine/place.h"
#include "parallel/comm/transport.h"
#include "parallel/comm/world.h"
#include "runtime/backend.h"

namespace deeppipe {

// It owns nothing, and is passed by value.
struct RankContext {
  World& world;
  const RankPlace& place;
  Backend& backend;
  Transport& transport;
};

}  // namespace deeppipe
