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

RankPlace Regrouped(const RankPlace& place, int together) {
  const int own = place.WorldRank(place.replica.index, place.rank);
  RankPlace regrouped = place;
  for (int replica = 0; replica < place.replica.count; ++replica) {
    for (int rank = 0; rank < place.ranks; ++rank) {
      const int world_rank = place.world_ranks[PositionOf(replica, rank, place.ranks, together)];
      regrouped.world_ranks[replica * place.ranks + rank] = world_rank;
      if (world_rank != own) continue;
      regrouped.replica.index = replica;
      regrouped.rank = rank;
    }
  }
  return regrouped;
}

}  // namespace deeppipe
