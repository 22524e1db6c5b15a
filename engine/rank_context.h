// What one rank computes and communicates with, and where it stands among the job's other ranks.
#pragma once

#include <string>
#include <string_view>
#include <vector>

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

  // A collective. Returns every rank's value, by replica and then by rank in the pipeline.
  std::vector<std::string> Gather(const std::string& value, std::string_view what) const {
    std::vector<std::string> by_world_rank = world.AllGather(value, what);
    std::vector<std::string> values;
    values.reserve(by_world_rank.size());
    for (const int rank : place.world_ranks) values.push_back(std::move(by_world_rank[rank]));
    return values;
  }
};

}  // namespace deeppipe
