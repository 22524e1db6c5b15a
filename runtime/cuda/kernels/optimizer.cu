// Norms and AdamW over flat buffers, with one block for each segment.
#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {
namespace {

__global__ void __launch_bounds__(kBlock) SumSquaresKernel(SumSquaresArgs args) {
  const Segment segment = args.segments[blockIdx.x];
  double sum = 0;
  for (int offset = Thread() * kGroup; offset < segment.size; offset += kBlock * kGroup) {
    const Floats values = Load(args.values + segment.first + offset, segment.size - offset);
#pragma unroll
    for (const double value : values.at) sum += value * value;
  }
  sum = OverTeam(kBlock, sum, Plus());
  if (Thread() == 0) args.sums[blockIdx.x] = sum;
}

__device__ __forceinline__ void Update(const AdamWArgs& args, const AdamScalars& scalars,
                                       float rate, float decay, int64_t first, int count) {
  const Floats gradients = Load(args.gradients + first, count);
  Floats weights = Load(args.weights + first, count);
  Floats m = Load(args.first_moments + first, count);
  Floats v = Load(args.second_moments + first, count);
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const float g = scalars.gradient_scale * gradients.at[i];
    m.at[i] = args.beta1 * m.at[i] + (1 - args.beta1) * g;
    v.at[i] = args.beta2 * v.at[i] + (1 - args.beta2) * g * g;
    weights.at[i] =
        decay * weights.at[i] - rate * scalars.correction1 * m.at[i] /
                                    (sqrtf(scalars.correction2 * v.at[i]) + args.epsilon);
  }
  Store(args.weights + first, count, weights);
  Store(args.first_moments + first, count, m);
  Store(args.second_moments + first, count, v);
  if (args.bf16_weights != nullptr) {
    Store(static_cast<Bf16*>(args.bf16_weights) + first, count, weights);
  }
}

__global__ void __launch_bounds__(kBlock) AdamWKernel(AdamWArgs args) {
  const Segment segment = args.segments[blockIdx.x];
  const AdamScalars scalars = *args.scalars;
  const float rate = scalars.lr * segment.lr_scale;
  const float decay = segment.decays ? 1 - rate * args.weight_decay : 1;
  for (int offset = Thread() * kGroup; offset < segment.size; offset += kBlock * kGroup) {
    const int64_t first = segment.first + offset;
    if (scalars.skip == 0) Update(args, scalars, rate, decay, first, segment.size - offset);
    Store(args.gradients + first, segment.size - offset, {});
  }
}

}  // namespace

void SumSquares(const Queue& queue, const SumSquaresArgs& args) {
  Launch(queue, SumSquaresKernel, {.blocks = Blocks(args.count), .shared_bytes = kTeamSharedBytes},
         args);
}

void AdamW(const Queue& queue, const AdamWArgs& args) {
  Launch(queue, AdamWKernel, {Blocks(args.count)}, args);
}

}  // namespace deeppipe::cuda
