// Where a slice's backward pass leaves the gradients of keys and values: with the slice's own rows,
// or in the sums that wait for an earlier slice.
#pragma once

#include "runtime/cuda/kernels/tiles.cuh"

namespace deeppipe::cuda {

// Of the keys, or of the values, of one sequence.
struct KeyOutlet {
  const Tensor& own;
  const Tensor& sums;
  int first_own;
  bool continues;

  __device__ __forceinline__ KeyOutlet(const AttentionBackwardArgs& args, bool values, int sequence)
      : own(values ? args.dv : args.dk),
        sums(values ? args.dv_sums : args.dk_sums),
        first_own(args.forward.batch->first_row),
        continues(args.forward.batch->continues != 0 &&
                  sequence + 1 == args.forward.batch->sequences) {}

  // Rows count from the window's start.
  template <typename T>
  __device__ __forceinline__ void Write(Group group, Floats gradients) const {
    if (continues) gradients += Load<float>(sums, group);
    if (group.row < first_own) {
      Store<float>(sums, group, gradients);
    } else {
      Store<T>(own, InRow(group, group.row - first_own), gradients);
    }
  }

  // For two neighbours in bf16, whose address is aligned.
  __device__ __forceinline__ void WritePair(int row, int col, float first, float second) const {
    if (continues) {
      const float2 sum = *reinterpret_cast<const float2*>(At<float>(sums, row, col));
      first += sum.x;
      second += sum.y;
    }
    if (row < first_own) {
      StorePair(At<float>(sums, row, col), first, second);
    } else {
      StorePair(At<Bf16>(own, row - first_own, col), first, second);
    }
  }
};

}  // namespace deeppipe::cuda
