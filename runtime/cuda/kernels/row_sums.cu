// Adds up the parts of sums over rows, which other kernels have left.
#include <algorithm>

#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {
namespace {

// A block takes one strip of one sum's columns.
constexpr int kStripGroups = 4;
constexpr int kStripCols = kStripGroups * kGroup;
constexpr int kRowsAtOnce = kBlock / kStripGroups;
constexpr int kLoadsInFlight = 4;

struct PartialSums {
  PartialSum at[kMaxSumsAtOnce];
};

__device__ __forceinline__ Floats SumOwnRows(const PartialSum& own, int col) {
  Floats sums = {};
  for (int first = Thread() / kStripGroups; first < own.rows;
       first += kLoadsInFlight * kRowsAtOnce) {
    Floats loaded[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int row = first + load * kRowsAtOnce;
      loaded[load] =
          Load(own.parts + (int64_t{row} * own.cols + col), row < own.rows ? own.cols - col : 0);
    }
#pragma unroll
    for (const Floats& values : loaded) sums += values;
  }
  return sums;
}

__global__ void __launch_bounds__(kBlock) AddPartsKernel(PartialSums sums) {
  const PartialSum own = sums.at[blockIdx.y];
  const int strip = static_cast<int>(blockIdx.x) * kStripCols;
  if (strip >= own.cols) return;
  const float sum =
      OverStrip<kStripGroups>(SumOwnRows(own, strip + Thread() % kStripGroups * kGroup));
  if (Thread() < Min(kStripCols, own.cols - strip)) own.sum[strip + Thread()] += sum;
}

}  // namespace

void AddParts(const Queue& queue, std::span<const PartialSum> sums) {
  if (sums.empty()) return;
  PartialSums args = {};
  std::ranges::copy(sums, args.at);
  const int cols = std::ranges::max(sums, {}, &PartialSum::cols).cols;
  Launch(queue, AddPartsKernel,
         {.blocks = Blocks(CeilDiv(cols, kStripCols), std::ssize(sums)),
          .shared_bytes = kStripSharedBytes},
         args);
}

}  // namespace deeppipe::cuda
