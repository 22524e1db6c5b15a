// A team of threads keeps a row in registers. Its size follows the width, so at 64 a warp has eight
// rows, at 512 one, and wider rows take several warps.
#pragma once

#include <algorithm>
#include <bit>

#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {

inline constexpr int kOwnGroups = 2;  // Of a row, in each thread.
inline constexpr int kOwnCols = kOwnGroups * kGroup;
inline constexpr int kMaxTeam = kMaxHidden / kOwnCols;

struct Teams {
  int size;       // Threads.
  int per_block;  // And so rows.

  __device__ int Own() const { return Thread() / size; }
  __device__ int Col(int group) const { return (group * size + (Thread() & (size - 1))) * kGroup; }
};

inline Teams TeamsFor(int hidden) {
  const int size = static_cast<int>(std::bit_ceil<unsigned>(CeilDiv(hidden, kOwnCols)));
  return {size, std::max(kBlock / size, 1)};
}

// With a team for each row.
inline Grid GridOfTeams(Teams teams, int rows) {
  return {.blocks = Blocks(CeilDiv(rows, teams.per_block)),
          .threads = teams.size * teams.per_block,
          .shared_bytes = kTeamSharedBytes};
}

}  // namespace deeppipe::cuda
