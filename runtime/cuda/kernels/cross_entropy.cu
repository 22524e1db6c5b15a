// Cross-entropy with label smoothing, a slice of the vocabulary at a time. A block takes a row, and
// reads it once for its sums and once more, from cache, for its exponentials.
#include <cfloat>

#include "runtime/cuda/kernels/groups.cuh"
#include "runtime/logit_sums.h"

namespace deeppipe::cuda {
namespace {

struct RowStatistics {
  float largest;
  float exponentials;  // The sum of exp(logit - largest).
  float sum;
};

__device__ __forceinline__ RowStatistics StatisticsOf(const Tensor& logits, int row) {
  RowStatistics own = {-FLT_MAX, 0, 0};
  for (int col = Thread() * kGroup; col < logits.cols; col += kBlock * kGroup) {
    const Group group = GroupAt(logits, row, col);
    const Floats values = Load<float>(logits, group);
    float largest = own.largest;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i < group.count) largest = fmaxf(largest, values.at[i]);
    }
    own.exponentials *= expf(own.largest - largest);
    own.largest = largest;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i < group.count) own.exponentials += expf(values.at[i] - largest);
      own.sum += values.at[i];
    }
  }
  const float largest = OverTeam(kBlock, own.largest, Larger());
  return {largest, OverTeam(kBlock, own.exponentials * expf(own.largest - largest), Plus()),
          OverTeam(kBlock, own.sum, Plus())};
}

template <typename T>
__global__ void __launch_bounds__(kBlock) ExponentiateKernel(ExponentiateArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  if (args.targets[row] == kNoToken) return;
  const int target = args.targets[row] - args.first_token;
  // An exponential may overwrite this logit, but only after the barriers in StatisticsOf.
  const float target_logit =
      target >= 0 && target < args.logits.cols ? *At<float>(args.logits, row, target) : 0;
  const RowStatistics own = StatisticsOf(args.logits, row);
  if (Thread() == 0 && Given(args.sums)) {
    TakeIn(args, row, {own.largest, own.exponentials, own.sum, target_logit});
  }
  if (!Given(args.exponentials)) return;

  if (Thread() == 0) *At<float>(args.shifts, row) = own.largest;
  for (int col = Thread() * kGroup; col < args.logits.cols; col += kBlock * kGroup) {
    const Group group = GroupAt(args.logits, row, col);
    Floats values = Load<float>(args.logits, group);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) values.at[i] = expf(values.at[i] - own.largest);
    Store<T>(args.exponentials, group, values);
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlock) CrossEntropyKernel(CrossEntropyArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  if (Thread() == 0 && Given(args.losses)) WriteLosses(args, row);
  if (!Given(args.d_logits)) return;

  const bool has_loss = args.targets[row] != kNoToken;
  const int target = args.targets[row] - args.first_token;
  const int tokens = TokensOfGradient(args);
  const LogitGradient gradient = has_loss ? LogitGradientOf(args, row) : LogitGradient{};
  for (int col = Thread() * kGroup; col < args.d_logits.cols; col += kBlock * kGroup) {
    const Group group = GroupAt(args.d_logits, row, col);
    Floats values = has_loss ? Load<T>(args.d_logits, group) : Floats{};
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      values.at[i] =
          col + i == target ? gradient.of_target : gradient.slope * values.at[i] + gradient.offset;
      if (col + i >= tokens) values.at[i] = 0;
    }
    Store<T>(args.d_logits, group, values);
  }
}

}  // namespace

void Exponentiate(const Queue& queue, const ExponentiateArgs& args) {
  Launch(queue, IsBf16(args.exponentials) ? ExponentiateKernel<Bf16> : ExponentiateKernel<float>,
         {.blocks = Blocks(args.logits.rows), .shared_bytes = kTeamSharedBytes}, args);
}

void CrossEntropy(const Queue& queue, const CrossEntropyArgs& args) {
  Launch(queue, IsBf16(args.d_logits) ? CrossEntropyKernel<Bf16> : CrossEntropyKernel<float>,
         {.blocks = Blocks(args.sums.rows)}, args);
}

}  // namespace deeppipe::cuda
