// Norms and AdamW over flat buffers, with one block for each segment, and the sum over replicas.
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
                                       const Segment& segment, int offset) {
  const float rate = scalars.lr * segment.lr_scale;
  const float decay = segment.decays ? 1 - rate * args.weight_decay : 1;
  const int64_t first = segment.first + offset;
  const int count = segment.size - offset;
  const Floats gradients = Load(args.gradients + first, count);
  Floats weights = Load(args.weights + first, count);
  Floats m = Load(args.first_moments + first, count);
  float* second_moments = args.second_moments + (first - segment.second_gap);
  Floats v = Load(second_moments, count);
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
  Store(second_moments, count, v);
  if (args.bf16_weights == nullptr) return;
  Bf16* start = static_cast<Bf16*>(args.bf16_weights) + segment.first;
  if (segment.exact) {
    Store(reinterpret_cast<float*>(start) + offset, count, weights);
  } else {
    Store(start + offset, count, weights);
  }
}

__global__ void __launch_bounds__(kBlock) AdamWKernel(AdamWArgs args) {
  const Segment segment = args.segments[blockIdx.x];
  const AdamScalars scalars = *args.scalars;
  for (int offset = Thread() * kGroup; offset < segment.size; offset += kBlock * kGroup) {
    if (scalars.skip == 0) Update(args, scalars, segment, offset);
    Store(args.gradients + segment.first + offset, segment.size - offset, {});
  }
}

__global__ void __launch_bounds__(kBlock) AddInOrderKernel(AddInOrderArgs args) {
  const int64_t first = (int64_t{blockIdx.x} * kBlock + threadIdx.x) * kGroup;
  if (first >= args.count) return;
  const int count = args.count - first < kGroup ? static_cast<int>(args.count - first) : kGroup;
  Floats sum = Load(args.Of(0) + first, count);
  for (int place = 1; place < args.replicas; ++place) sum += Load(args.Of(place) + first, count);
  Store(args.own + first, count, sum);
}

}  // namespace

void SumSquares(const Queue& queue, const SumSquaresArgs& args) {
  Launch(queue, SumSquaresKernel, {.blocks = Blocks(args.count), .shared_bytes = kTeamSharedBytes},
         args);
}

void AddInOrder(const Queue& queue, const AddInOrderArgs& args) {
  Launch(queue, AddInOrderKernel, {Blocks(CeilDiv(args.count, kBlock * kGroup))}, args);
}

void AdamW(const Queue& queue, const AdamWArgs& args) {
  Launch(queue, AdamWKernel, {Blocks(args.count)}, args);
}

}  // namespace deeppipe::cuda
