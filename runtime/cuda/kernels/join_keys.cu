// Gathers the keys and values of a window's slices, from where each slice has kept them.
#include <algorithm>

#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {
namespace {

// A graph freezes the grid, and the rows differ from slice to slice. So few blocks share them out.
constexpr unsigned kMostJoiningBlocks = 1024;

template <typename T>
__global__ void __launch_bounds__(kBlock) JoinKeysKernel(JoinKeysArgs args) {
  const int first_own = args.batch->first_row;
  const int first = Given(args.kept) ? args.keys[0].first : first_own;
  const unsigned per_row = (static_cast<unsigned>(args.own.cols) + kGroup - 1) / kGroup;
  const unsigned count = (first_own + args.own.rows - first) * per_row;
  for (unsigned i = blockIdx.x * kBlock + threadIdx.x; i < count; i += gridDim.x * kBlock) {
    const Group to = GroupAt(args.joined, first + static_cast<int>(i / per_row),
                             static_cast<int>(i % per_row * kGroup));
    const int row = to.row % args.slice_rows;
    const bool own = to.row >= first_own;
    Tensor from = own ? args.own : args.kept;
    if (!own) {
      from.data += args.slots[to.row / args.slice_rows] - args.slots[first_own / args.slice_rows];
    }
    const Packed<T> values = LoadPacked<T>(from, InRow(to, row));
    StorePacked(At<T>(args.joined, to.row, to.col), to.count, values);
    if (own && Given(args.kept) && args.kept.data != args.own.data) {
      StorePacked(At<T>(args.kept, row, to.col), to.count, values);
    }
  }
}

}  // namespace

void JoinKeys(const Queue& queue, const JoinKeysArgs& args) {
  Launch(queue, IsBf16(args.own) ? JoinKeysKernel<Bf16> : JoinKeysKernel<float>,
         {Blocks(std::min(GridOver(args.joined).blocks.x, kMostJoiningBlocks))}, args);
}

}  // namespace deeppipe::cuda
