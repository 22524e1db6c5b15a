// Kernels that treat each element alone: activations, conversion and addition.
#include "runtime/cuda/kernels/groups.cuh"
#include "runtime/cuda/row_sums.h"

namespace deeppipe::cuda {
namespace {

__device__ __forceinline__ float NormalCdf(float x) { return 0.5F + 0.5F * erff(x * 0.70710678F); }
__device__ __forceinline__ float NormalPdf(float x) { return 0.39894228F * expf(-0.5F * x * x); }

template <typename T>
__global__ void __launch_bounds__(kBlock) ActivateKernel(ActivateArgs args) {
  const Group group = OwnGroup(args.y);
  Floats values = Load<T>(args.x, group);
  const Floats bias = Load<T>(args.bias, InRow(group, 0));
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    float x = values.at[i] + bias.at[i];
    if (args.activation == Activation::kRelu) x = x < 0 ? 0.0F : x;
    if (args.activation == Activation::kGelu) x *= NormalCdf(x);
    values.at[i] = x;
  }
  Store<T>(args.y, group, values);
}

struct SlopeArgs : LinearBackwardInputArgs {
  Tensor bias_parts;  // A row for each slab.
};

// A block takes a strip of columns in a slab of rows, and each of its warps one row at a time.
constexpr int kSlopeCols = kWarp * kGroup;
constexpr int kBlockWarps = kBlock / kWarp;
constexpr int kSlopeRowsInFlight = 4;
static_assert(kActivationSlabRows % (kSlopeRowsInFlight * kBlockWarps) == 0);

__device__ __forceinline__ Floats ThroughActivation(Activation activation, Floats dx,
                                                    const Floats& kept) {
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const float x = kept.at[i];
    if (activation == Activation::kRelu) {
      dx.at[i] = x > 0 ? dx.at[i] : 0.0F;
    } else {
      dx.at[i] *= NormalCdf(x) + x * NormalPdf(x);
    }
  }
  return dx;
}

template <typename T>
__global__ void __launch_bounds__(kBlock) ActivateBackwardKernel(SlopeArgs args) {
  const int strip = static_cast<int>(blockIdx.x) * kSlopeCols;
  const auto slab = static_cast<int>(FromTheEnd(blockIdx.y, gridDim.y));
  Floats sums = {};
#pragma unroll 1
  for (int first = Warp(); first < kActivationSlabRows; first += kSlopeRowsInFlight * kBlockWarps) {
    const auto group_of = [&](int turn) {
      return GroupAt(args.dx, slab * kActivationSlabRows + first + turn * kBlockWarps,
                     strip + Lane() * kGroup);
    };
    Packed<T> dx[kSlopeRowsInFlight];
    Packed<T> kept[kSlopeRowsInFlight];
#pragma unroll
    for (int turn = 0; turn < kSlopeRowsInFlight; ++turn) {
      dx[turn] = LoadPacked<T>(args.dx, group_of(turn));
      kept[turn] = LoadPacked<T>(args.kept, group_of(turn));
    }
#pragma unroll
    for (int turn = 0; turn < kSlopeRowsInFlight; ++turn) {
      const Floats result = ThroughActivation(args.activation, Widen(dx[turn]), Widen(kept[turn]));
      Store<T>(args.dx, group_of(turn), result);
      sums += result;
    }
  }
  if (!Given(args.bias_parts)) return;
  const float sum = OverStrip<kWarp>(sums);
  if (strip + Thread() < args.dx.cols) *At<float>(args.bias_parts, slab, strip + Thread()) = sum;
}

struct SlabArgs {
  Tensor operand;
  Tensor parts;  // A row for each slab.
};

template <typename T>
__global__ void __launch_bounds__(kBlock) SumSlabsKernel(SlabArgs args) {
  const int strip = static_cast<int>(blockIdx.x) * kSlopeCols;
  const auto slab = static_cast<int>(blockIdx.y);
  Floats sums = {};
#pragma unroll 4
  for (int row = Warp(); row < kActivationSlabRows; row += kBlockWarps) {
    sums += Load<T>(args.operand, GroupAt(args.operand, slab * kActivationSlabRows + row,
                                          strip + Lane() * kGroup));
  }
  const float sum = OverStrip<kWarp>(sums);
  if (strip + Thread() < args.operand.cols) *At<float>(args.parts, slab, strip + Thread()) = sum;
}

template <typename T>
__global__ void __launch_bounds__(kBlock) SwiGluKernel(SwiGluArgs args) {
  const Group left = OwnGroup(args.out);
  const Group right = {left.row, left.col + args.out.cols, left.count};
  Floats gate = Load<T>(args.projected, left);
  Floats up = Load<T>(args.projected, right);
  const Floats d_out = Load<T>(args.d_out, left);
  Floats out;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const float sigmoid = 1 / (1 + expf(-gate.at[i]));
    const float silu = gate.at[i] * sigmoid;
    out.at[i] = silu * up.at[i];
    gate.at[i] = d_out.at[i] * up.at[i] * (sigmoid + silu * (1 - sigmoid));
    up.at[i] = d_out.at[i] * silu;
  }
  Store<T>(args.out, left, out);
  Store<T>(args.d_projected, left, gate);
  Store<T>(args.d_projected, right, up);
}

template <typename T>
__global__ void __launch_bounds__(kBlock) ApplyGainKernel(ApplyGainArgs args) {
  const Group group = OwnGroup(args.out);
  const Floats normalized = Load<T>(args.normalized, group);
  const Floats gain = Load<float>(args.gain, InRow(group, 0));
  Floats out = Load<float>(args.bias, InRow(group, 0));
#pragma unroll
  for (int i = 0; i < kGroup; ++i) out.at[i] += normalized.at[i] * gain.at[i];
  Store<T>(args.out, group, out);
}

template <typename T>
struct FlatArgs {
  T* to;
  const float* from;
  int64_t count;
};

// to = from, or to += from
template <typename T, bool kAdd>
__global__ void __launch_bounds__(kBlock) FlatKernel(FlatArgs<T> args) {
  const int64_t first = (int64_t{blockIdx.x} * kBlock + threadIdx.x) * kGroup;
  if (first >= args.count) return;
  const int count = args.count - first < kGroup ? static_cast<int>(args.count - first) : kGroup;
  Floats values = Load(args.from + first, count);
  if constexpr (kAdd) values += Load(args.to + first, count);
  Store(args.to + first, count, values);
}

template <bool kAdd, typename T>
void LaunchFlat(const Queue& queue, const FlatArgs<T>& args) {
  Launch(queue, FlatKernel<T, kAdd>, {Blocks(CeilDiv(args.count, kBlock * kGroup))}, args);
}

}  // namespace

void Activate(const Queue& queue, const ActivateArgs& args) {
  Launch(queue, IsBf16(args.y) ? ActivateKernel<Bf16> : ActivateKernel<float>, GridOver(args.y),
         args);
}

void ActivateBackward(const Queue& queue, const LinearBackwardInputArgs& args, RowSums& sums) {
  const auto slabs = static_cast<int>(CeilDiv(args.dx.rows, kActivationSlabRows));
  sums.Add(queue, {args.d_bias}, slabs, [&](const RowSums::Three& parts) {
    Launch(queue, IsBf16(args.dx) ? ActivateBackwardKernel<Bf16> : ActivateBackwardKernel<float>,
           {.blocks = Blocks(CeilDiv(args.dx.cols, kSlopeCols), slabs),
            .shared_bytes = kStripSharedBytes},
           SlopeArgs{args, parts[0]});
  });
}

void AddRows(const Queue& queue, const Tensor& operand, const Tensor& sum, RowSums& sums) {
  if (!sum) return;
  const auto slabs = static_cast<int>(CeilDiv(operand.rows, kActivationSlabRows));
  sums.Add(queue, {sum}, slabs, [&](const RowSums::Three& parts) {
    Launch(queue, IsBf16(operand) ? SumSlabsKernel<Bf16> : SumSlabsKernel<float>,
           {.blocks = Blocks(CeilDiv(operand.cols, kSlopeCols), slabs),
            .shared_bytes = kStripSharedBytes},
           SlabArgs{operand, parts[0]});
  });
}

void SwiGlu(const Queue& queue, const SwiGluArgs& args) {
  Launch(queue, IsBf16(args.out) ? SwiGluKernel<Bf16> : SwiGluKernel<float>, GridOver(args.out),
         args);
}

void ApplyGain(const Queue& queue, const ApplyGainArgs& args) {
  Launch(queue, IsBf16(args.out) ? ApplyGainKernel<Bf16> : ApplyGainKernel<float>,
         GridOver(args.out), args);
}

void Convert(const Queue& queue, const Tensor& to, const Tensor& from) {
  if (IsBf16(to)) {
    LaunchFlat<false, Bf16>(queue, {to.Row<Bf16>(), from.Row<float>(), from.size()});
  } else {
    LaunchFlat<false, float>(queue, {to.Row<float>(), from.Row<float>(), from.size()});
  }
}

void Add(const Queue& queue, float* sum, const float* addend, int64_t count) {
  LaunchFlat<true, float>(queue, {sum, addend, count});
}

}  // namespace deeppipe::cuda
