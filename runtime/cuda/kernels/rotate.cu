// Rotary positions, in both directions. A thread takes one group from each half of a head.
#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {
namespace {

// A copy takes each row as one head, and with an odd width its second half is the shorter.
struct TurnArgs : RotateArgs {
  int half;
  int groups_per_half;
  int threads_per_row;
};

__device__ __forceinline__ Floats LoadEither(const Tensor& from, Group group) {
  return from.dtype == DType::kBf16 ? Load<Bf16>(from, group) : Load<float>(from, group);
}

__device__ __forceinline__ void StoreEither(const Tensor& to, Group group, const Floats& values) {
  to.dtype == DType::kBf16 ? Store<Bf16>(to, group, values) : Store<float>(to, group, values);
}

__global__ void __launch_bounds__(kBlock) RotateKernel(TurnArgs args) {
  const int index = static_cast<int>(FromTheEnd(blockIdx.x, gridDim.x)) * kBlock + Thread();
  const int row = index / args.threads_per_row;
  if (row >= args.from.rows) return;
  const int head = index % args.threads_per_row / args.groups_per_half;
  const int col = index % args.groups_per_half * kGroup;
  const Group first = {row, 2 * head * args.half + col, Min(args.half - col, kGroup)};
  const Group second = {row, first.col + args.half,
                        Min(first.count, args.from.cols - first.col - args.half)};
  Floats x = LoadEither(args.from, first);
  Floats y = LoadEither(args.from, second);
  if (Given(args.table)) {
    const int position = args.positions[row];
    const Floats cosines = Load<float>(args.table, {position, col, first.count});
    const Floats sines = Load<float>(args.table, {position, args.half + col, first.count});
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float sine = args.inverse ? -sines.at[i] : sines.at[i];
      const float turned = x.at[i] * cosines.at[i] - y.at[i] * sine;
      y.at[i] = y.at[i] * cosines.at[i] + x.at[i] * sine;
      x.at[i] = turned;
    }
  }
  StoreEither(args.to, first, x);
  StoreEither(args.to, second, y);
}

}  // namespace

void Rotate(const Queue& queue, const RotateArgs& args) {
  const int width = args.table ? args.table.cols : args.from.cols;
  const int half = (width + 1) / 2;
  const auto groups = static_cast<int>(CeilDiv(half, kGroup));
  const int per_row = args.from.cols / width * groups;
  Launch(queue, RotateKernel, {Blocks(CeilDiv(int64_t{args.from.rows} * per_row, kBlock))},
         TurnArgs{args, half, groups, per_row});
}

}  // namespace deeppipe::cuda
