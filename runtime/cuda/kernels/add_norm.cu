// Dropout, the residual sum and a norm in one pass over memory, in both directions.
#include <algorithm>

#include "runtime/cuda/kernels/teams.cuh"
#include "runtime/cuda/row_sums.h"

namespace deeppipe::cuda {
namespace {

struct ForwardArgs : AddNormArgs {
  Teams teams;
};

// Scales the row, after centring it unless the norm is RMSNorm, and returns the scale.
__device__ __forceinline__ float Normalize(const ForwardArgs& args, Floats (&row)[kOwnGroups],
                                           const Group (&groups)[kOwnGroups]) {
  const int team = args.teams.size;
  const auto hidden = static_cast<float>(args.residual.cols);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOwnCols; ++i) sum += row[i / kGroup].at[i % kGroup];
  const float mean = Given(args.bias) ? OverTeam(team, sum, Plus()) / hidden : 0.0F;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kOwnCols; ++i) {
    float& value = row[i / kGroup].at[i % kGroup];
    value = i % kGroup < groups[i / kGroup].count ? value - mean : 0.0F;
    squares += value * value;
  }
  const float scale = 1 / sqrtf(OverTeam(team, squares, Plus()) / hidden + args.epsilon);
#pragma unroll
  for (int i = 0; i < kOwnCols; ++i) row[i / kGroup].at[i % kGroup] *= scale;
  return scale;
}

template <typename T>
__global__ void __launch_bounds__(kMaxTeam) AddNormKernel(ForwardArgs args) {
  const auto block = static_cast<int>(FromTheEnd(blockIdx.x, gridDim.x));
  const int row = block * args.teams.per_block + args.teams.Own();
  Group groups[kOwnGroups];
  Floats sums[kOwnGroups];
  Packed<T> branches[kOwnGroups];
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    groups[g] = GroupAt(args.residual, row, args.teams.Col(g));
    sums[g] = Load<float>(args.residual, groups[g]);
    branches[g] = LoadPacked<T>(args.branch, groups[g]);
  }
  const float gate = Given(args.gate) ? *At<float>(args.gate, 0) : 1.0F;
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    Floats branch = Widen(branches[g]);
    ApplyDropout(args.dropout, groups[g], branch);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      sums[g].at[i] = args.alpha * sums[g].at[i] + gate * branch.at[i];
    }
    Store<float>(args.sum, groups[g], sums[g]);
  }

  if (Given(args.gain)) {
    const float scale = Normalize(args, sums, groups);
    if (groups[0].col == 0 && groups[0].count > 0) *At<float>(args.inverse_deviation, row) = scale;
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) {
      const Floats gain = Load<float>(args.gain, InRow(groups[g], 0));
      const Floats bias = Load<float>(args.bias, InRow(groups[g], 0));
      Store<T>(args.normalized, groups[g], sums[g]);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sums[g].at[i] = sums[g].at[i] * gain.at[i] + bias.at[i];
    }
  }
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    Store<float>(args.out, groups[g], sums[g]);
    Store<T>(args.operand, groups[g], sums[g]);
  }
}

struct BackwardArgs : AddNormBackwardArgs {
  Teams teams;
  // Each has a row for each block.
  Tensor gain_or_gate_parts;
  Tensor bias_parts;
  Tensor branch_bias_parts;
};

// Where a team's sums of the columns lie in shared memory, after the bytes that OverTeam uses.
__device__ __forceinline__ float* TeamSums(Teams teams, int team) {
  return SharedMemory<float>() + kTeamSharedBytes / sizeof(float) + team * teams.size * kOwnCols;
}

// A thread's share of the parameters' gradients, over all of its rows. Its registers have no room
// for that of the branch's bias, which is in TeamSums.
struct ParameterSums {
  Floats gain[kOwnGroups];
  Floats bias[kOwnGroups];
  float gate;
};

// Turns the gradient of LayerNorm's output into that of its input.
template <typename T>
__device__ __forceinline__ void NormalizeBackward(const BackwardArgs& args,
                                                  const Group (&groups)[kOwnGroups],
                                                  Floats (&d)[kOwnGroups], ParameterSums& sums) {
  Packed<T> kept[kOwnGroups];
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) kept[g] = LoadPacked<T>(args.normalized, groups[g]);
  const int row = groups[0].row;
  const float scale = row < args.d_out.rows ? *At<float>(args.inverse_deviation, row) : 0.0F;
  float sum = 0;
  float dot = 0;
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    const Floats gain = Load<float>(args.gain, InRow(groups[g], 0));
    const Floats normalized = Widen(kept[g]);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      sums.gain[g].at[i] += d[g].at[i] * normalized.at[i];
      sums.bias[g].at[i] += d[g].at[i];
      d[g].at[i] *= gain.at[i];
      sum += d[g].at[i];
      dot += d[g].at[i] * normalized.at[i];
    }
  }
  const auto hidden = static_cast<float>(args.d_out.cols);
  const float mean = Given(args.d_bias) ? OverTeam(args.teams.size, sum, Plus()) / hidden : 0.0F;
  const float mean_dot = OverTeam(args.teams.size, dot, Plus()) / hidden;
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    const Floats normalized = Widen(kept[g]);
    const Floats d_sum = Load<float>(args.d_sum, groups[g]);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      d[g].at[i] = fmaf(scale, d[g].at[i] - mean - normalized.at[i] * mean_dot, d_sum.at[i]);
    }
  }
}

// Passes the sum's gradient on to its two terms.
template <typename T>
__device__ __forceinline__ void AddBackward(const BackwardArgs& args, Group group, Floats d,
                                            ParameterSums& sums) {
  Floats d_residual;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) d_residual.at[i] = args.alpha * d.at[i];
  Store<float>(args.d_residual, group, d_residual);

  ApplyDropout(args.dropout, group, d);
  if (Given(args.gate)) {
    const float gate = *At<float>(args.gate, 0);
    const Floats branch = Load<T>(args.branch, group);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      sums.gate += d.at[i] * branch.at[i];
      d.at[i] *= gate;
    }
  }
  Store<T>(args.d_branch, group, d);
  if (Given(args.branch_bias_parts) && group.count > 0) {
    float* own = TeamSums(args.teams, args.teams.Own()) + group.col;
    d += Load(own, kGroup);
    Store(own, kGroup, d);
  }
}

__device__ __forceinline__ void SetTeamSums(Teams teams, const Floats (&own)[kOwnGroups]) {
#pragma unroll
  for (int g = 0; g < kOwnGroups; ++g) {
    Store(TeamSums(teams, teams.Own()) + teams.Col(g), kGroup, own[g]);
  }
}

// Adds the teams' sums, and writes them to the block's row of `parts`.
__device__ __forceinline__ void StoreBlockSums(Teams teams, const Tensor& parts) {
  __syncthreads();
  for (int col = Thread(); col < parts.cols; col += static_cast<int>(blockDim.x)) {
    float sum = 0;
    for (int team = 0; team < teams.per_block; ++team) sum += TeamSums(teams, team)[col];
    *At<float>(parts, static_cast<int>(blockIdx.x), col) = sum;
  }
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(kMaxTeam) AddNormBackwardKernel(BackwardArgs args) {
  const int block = static_cast<int>(blockIdx.x);
  ParameterSums sums = {};
  SetTeamSums(args.teams, sums.bias);
  // From the last rows to the first, for the reason that FromTheEnd gives.
  for (int end = args.d_out.rows - block * args.teams.per_block; end > 0;
       end -= static_cast<int>(gridDim.x) * args.teams.per_block) {
    const int row = end > args.teams.Own() ? end - 1 - args.teams.Own() : args.d_out.rows;
    Group groups[kOwnGroups];
    Floats d[kOwnGroups];
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) {
      groups[g] = GroupAt(args.d_out, row, args.teams.Col(g));
      d[g] = Load<float>(args.d_out, groups[g]);
    }
    if (Given(args.gain)) NormalizeBackward<T>(args, groups, d, sums);
#pragma unroll
    for (int g = 0; g < kOwnGroups; ++g) AddBackward<T>(args, groups[g], d[g], sums);
  }

  if (Given(args.branch_bias_parts)) StoreBlockSums(args.teams, args.branch_bias_parts);
  if (Given(args.gain)) {
    SetTeamSums(args.teams, sums.gain);
    StoreBlockSums(args.teams, args.gain_or_gate_parts);
    SetTeamSums(args.teams, sums.bias);
    StoreBlockSums(args.teams, args.bias_parts);
  } else if (Given(args.gate)) {
    const float sum = OverTeam(static_cast<int>(blockDim.x), sums.gate, Plus());
    if (Thread() == 0) *At<float>(args.gain_or_gate_parts, block) = sum;
  }
}

}  // namespace

void AddNorm(const Queue& queue, const AddNormArgs& args) {
  const Teams teams = TeamsFor(args.residual.cols);
  const bool bf16 = IsBf16(args.branch) || IsBf16(args.operand) || IsBf16(args.normalized);
  Launch(queue, bf16 ? AddNormKernel<Bf16> : AddNormKernel<float>,
         GridOfTeams(teams, args.residual.rows), ForwardArgs{args, teams});
}

void AddNormBackward(const Queue& queue, const AddNormBackwardArgs& args, RowSums& sums) {
  const Teams teams = TeamsFor(args.d_out.cols);
  const int threads = teams.size * teams.per_block;
  const int blocks =
      std::min(static_cast<int>(CeilDiv(args.d_out.rows, teams.per_block)), kMaxNormBlocks);
  const bool bf16 = IsBf16(args.branch) || IsBf16(args.d_branch) || IsBf16(args.normalized);
  const RowSums::Three gradients = {args.gain ? args.d_gain : args.d_gate, args.d_bias,
                                    args.d_branch_bias};
  sums.Add(queue, gradients, blocks, [&](const RowSums::Three& parts) {
    Launch(queue, bf16 ? AddNormBackwardKernel<Bf16> : AddNormBackwardKernel<float>,
           {.blocks = Blocks(blocks),
            .threads = threads,
            .shared_bytes = kTeamSharedBytes + sizeof(float) * kOwnCols * threads},
           BackwardArgs{args, teams, parts[0], parts[1], parts[2]});
  });
}

}  // namespace deeppipe::cuda
