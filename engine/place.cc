#include "engine/place.h"

#include <algorithm>
#include <map>
#include <utility>

namespace deeppipe {

RankPlace PlaceAmong(std::span<const std::string> hosts, int world_rank, int replicas) {
  std::map<std::string, int> first_ranks;
  std::vector<int> order;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    first_ranks.emplace(hosts[rank], rank);
    order.push_back(rank);
  }
  std::ranges::stable_sort(order, {}, [&](int rank) { return first_ranks[hosts[rank]]; });
  const int position = static_cast<int>(std::ranges::find(order, world_rank) - order.begin());
  const int ranks = static_cast<int>(hosts.size()) / replicas;
  return {{position / ranks, replicas}, position % ranks, ranks, std::move(order)};
}

}  // namespace deeppipe
