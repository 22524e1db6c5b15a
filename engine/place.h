// Says which replica of the pipeline a rank belongs to, and which place it has in that pipeline.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace deeppipe {

// Replica r of R runs the step's micro-batches r, r + R, r + 2R and so on.
struct Replica {
  int index = 0;
  int count = 1;

  int Global(int local) const { return index + local * count; }
  int ShareOf(int microbatches) const { return (microbatches - index + count - 1) / count; }
};

struct RankPlace {
  Replica replica;
  int rank = 0;  // In the pipeline.
  int ranks = 1;
  std::vector<int> world_ranks;  // By replica, and then by rank in the pipeline.

  int WorldRank(int of_replica, int of_rank) const {
    return world_ranks[of_replica * ranks + of_rank];
  }
  // The world's ranks that hold this rank's replica, in the pipeline's order.
  std::vector<int> OwnPipeline() const {
    const auto first = world_ranks.begin() + std::ptrdiff_t{replica.index} * ranks;
    return {first, first + ranks};
  }
};

// Fills one host after another, so that neighbouring stages share a host where they can, however
// the launcher dealt out the ranks. `hosts` is by world rank, and rank 0 stays first.
RankPlace PlaceAmong(std::span<const std::string> hosts, int world_rank, int replicas);

// Where a replica's rank lies among a job's ranks, host after host, if `together` replicas at a
// time have their ranks side by side.
inline int PositionOf(int replica, int rank, int ranks, int together) {
  return (replica / together * ranks + rank) * together + replica % together;
}

// Deals out the ranks of a result of PlaceAmong in that way.
RankPlace Regrouped(const RankPlace& place, int together);

}  // namespace deeppipe
