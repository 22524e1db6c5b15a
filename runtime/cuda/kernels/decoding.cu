// What decoding needs beside the forward pass: the likeliest tokens, and moves in a key-value
// cache.
#include <cfloat>
#include <cstring>

#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {
namespace {

using Key = unsigned long long;  // NOLINT(*-runtime-int): what a shuffle takes.

// Orders tokens by logit, and then lower ones first. No two are equal, even among NaNs.
__device__ __forceinline__ Key KeyOf(float logit, int token) {
  uint32_t bits = 0;
  memcpy(&bits, &logit, sizeof(bits));
  bits = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return (Key{bits} << 32) | ~static_cast<uint32_t>(token);
}

struct LargerKey {
  __device__ Key operator()(Key a, Key b) const { return a > b ? a : b; }
};

// A block takes a row, and passes over it once for each token that it picks.
__global__ void __launch_bounds__(kBlock) TopTokensKernel(TopTokensArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const int size = args.logits.cols;
  const float* logits = At<float>(args.logits, row);
  float largest = -FLT_MAX;
  for (int i = Thread(); i < size; i += kBlock) largest = fmaxf(largest, logits[i]);
  largest = OverTeam(kBlock, largest, Larger());
  float sum = 0;
  for (int i = Thread(); i < size; i += kBlock) sum += expf(logits[i] - largest);
  const float log_sum = logf(OverTeam(kBlock, sum, Plus()));
  if (Thread() == 0) *At<float>(args.log_sum, row) = largest + log_sum;

  Key previous = ~Key{0};
  for (int place = 0; place < args.tokens.cols; ++place) {
    int token = args.first_token;
    if (place > 0) {
      Key best = 0;
      for (int i = Thread(); i < size; i += kBlock) {
        const Key key = KeyOf(logits[i], i);
        if (i != args.first_token && (place == 1 || key < previous) && key > best) best = key;
      }
      previous = OverTeam(kBlock, best, LargerKey());
      token = static_cast<int>(~static_cast<uint32_t>(previous));
    }
    if (Thread() != 0) continue;
    *At<int32_t>(args.tokens, row, place) = token;
    *At<float>(args.log_probs, row, place) = (logits[token] - largest) - log_sum;
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlock) CopyRowsKernel(CopyRowsArgs args) {
  const RowMove move = args.moves[blockIdx.x];
  const int per_row = (args.to.cols + kGroup - 1) / kGroup;
  for (int i = Thread(); i < move.rows * per_row; i += kBlock) {
    const Group from = GroupAt(args.from, move.from + i / per_row, i % per_row * kGroup);
    Store<T>(args.to, InRow(from, move.to + i / per_row), Load<T>(args.from, from));
  }
}

}  // namespace

void TopTokens(const Queue& queue, const TopTokensArgs& args) {
  Launch(queue, TopTokensKernel,
         {.blocks = Blocks(args.logits.rows), .shared_bytes = kTeamSharedBytes}, args);
}

void CopyRows(const Queue& queue, const CopyRowsArgs& args) {
  Launch(queue, IsBf16(args.to) ? CopyRowsKernel<Bf16> : CopyRowsKernel<float>,
         {.blocks = Blocks(args.count)}, args);
}

}  // namespace deeppipe::cuda
