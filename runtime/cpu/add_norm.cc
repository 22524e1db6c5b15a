// Dropout, the residual sum and a norm in one pass over memory, and their gradients.

#include "runtime/arena.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/add_norm.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/blocks-inl.h"
#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// A block's rows go through each pass together. They are independent, so the processor overlaps
// their long chains of sums, roots and quotients.
constexpr int kMostBlockRows = 32;
// The rows whose sums across lanes are taken together.
constexpr int kGroup = kAvx512 ? 8 : std::min(4, kLanes);
// Rows have partial sums for d_gain, d_bias and d_branch_bias, whose vectors alternate. Where there
// is a gate, there is no gain, and d_gate's sum is the first float.
constexpr int kPartials = 3;

// What a block of rows keeps in the first level of cache.
struct Block {
  Block(Arena& arena, int width)
      : hidden(width),
        most_rows(std::clamp(2048 / std::max(width, 1) / 8 * 8, 8, kMostBlockRows)),
        stride(RoundUp(width, kMaxLanes)),
        values(arena.Take<float>(most_rows * stride)),
        draws(arena.Take<uint16_t>(most_rows * DrawsPerRow(width))),
        mask(arena.Take<uint8_t>(most_rows * Dropout::MaskBytes(width) + sizeof(uint64_t))) {}

  int hidden;
  int most_rows;
  int64_t stride;
  float* values;
  uint16_t* draws;
  uint8_t* mask;
};

// A number for each row of a block.
struct ByRow {
  HWY_INLINE Vector operator[](int row) const { return Splat(values[row]); }

  // Sets each to finish(the mean of its row), given a vector of sums for each. It may change
  // those after the last row.
  template <typename Finish>
  HWY_INLINE void Average(Vector* sums, int rows, int hidden, const Finish& finish) {
    for (int row = rows; row % kGroup != 0; ++row) sums[row] = sums[0];
    const Vector share = Splat(1 / static_cast<float>(hidden));
    for (int row = 0; row < rows; row += kGroup) {
      Write(finish(Totals<kGroup>(sums + row) * share), values + row);
    }
  }
  HWY_INLINE void Average(Vector* sums, int rows, int hidden) {
    Average(sums, rows, hidden, [](Vector mean) DEEPPIPE_INLINED { return mean; });
  }

  float values[kMostBlockRows + kMaxLanes] = {};
};

// The bits of a block's dropout masks.
class BlockMask {
 public:
  BlockMask(const Dropout& dropout, const Block& block)
      : dropout_(dropout),
        block_(block),
        drawer_(dropout),
        stride_(Dropout::MaskBytes(block.hidden)) {
    if (dropout.threshold == 0) std::fill_n(block.mask, block.most_rows * stride_, 0xFF);
  }

  void Draw(RowSpan rows) {
    if (dropout_.threshold == 0) return;
    if (dropout_.kept_mask != nullptr) bits_ = dropout_.kept_mask + rows.first * stride_;
    for (int row = 0; row < rows.length; row += 8) {
      drawer_.Draw<8>(rows.first + row, block_.hidden, block_.draws + row * stride_ * 8);
    }
    PackMask(block_.draws, rows.length * stride_ * 8, dropout_.threshold, bits_);
  }
  // For the backward pass.
  void Recall(RowSpan rows) {
    if (dropout_.threshold == 0 || dropout_.kept_mask == nullptr) return Draw(rows);
    bits_ = dropout_.kept_mask + rows.first * stride_;
  }

  const uint8_t* Row(int row) const { return bits_ + row * stride_; }
  int64_t stride() const { return stride_; }

 private:
  Dropout dropout_;
  const Block& block_;
  Drawer drawer_;
  int64_t stride_;
  uint8_t* bits_ = block_.mask;
};

template <typename Body>
HWY_INLINE void ForEachBlock(const Share& share, const Block& block, const Body& body) {
  for (int first = share.first; first < share.last; first += block.most_rows) {
    body(RowSpan{first, std::min(block.most_rows, share.last - first)});
  }
}

HWY_INLINE float GateOf(const Tensor& gate) { return gate ? *gate.Row<float>() : 1; }

// Leaves the rows' sums in the block's values, and a vector of each one's total in `totals`.
template <typename T, bool kBranch>
HWY_NOINLINE void SumRows(const AddNormArgs& args, RowSpan rows, const Block block,
                          const BlockMask& mask, Vector* totals) {
  const Vector alpha = Splat(args.alpha);
  const Vector scale = Splat(GateOf(args.gate) * args.dropout.scale);
  const float* residual = args.residual.Row<float>(rows.first);
  const T* branch = kBranch ? args.branch.Row<T>(rows.first) : nullptr;
  for (int row = 0; row < rows.length; ++row) {
    const uint8_t* bits = mask.Row(row);
    float* values = block.values + row * block.stride;
    Vector total = Zeros();
    ForEachVector(block.hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      Vector sum = alpha * Read(residual + i, count);
      if constexpr (kBranch) {
        sum = hn::IfThenElse(KeptLanes(bits, i), hn::MulAdd(Read(branch + i, count), scale, sum),
                             sum);
      }
      Write(sum, values + i);
      total += sum;
    });
    totals[row] = total;
    residual += block.hidden;
    if constexpr (kBranch) branch += block.hidden;
  }
}

HWY_NOINLINE void SumSquaredDeviations(int rows, const Block block, const ByRow& means,
                                       Vector* squares) {
  for (int row = 0; row < rows; ++row) {
    const float* values = block.values + row * block.stride;
    const Vector mean = means[row];
    Vector sum = Zeros();
    ForEachVector(block.hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector centred = FirstOf(Read(values + i) - mean, count, Zeros());
      sum = hn::MulAdd(centred, centred, sum);
    });
    squares[row] = sum;
  }
}

// A row of a tensor that may be left out.
template <typename T>
HWY_INLINE T* RowOrNull(const Tensor& tensor, int row) {
  return tensor ? tensor.Row<T>(row) : nullptr;
}

template <typename T>
HWY_NOINLINE void Normalize(const AddNormArgs& args, RowSpan rows, const Block block,
                            const ByRow& means, const ByRow& inverses) {
  const float* gain = args.gain.Row<float>();
  const float* bias = args.bias.Row<float>();
  T* normalized = args.normalized.Row<T>(rows.first);
  auto* out = RowOrNull<float>(args.out, rows.first);
  T* operand = RowOrNull<T>(args.operand, rows.first);
  for (int64_t row = 0, start = 0; row < rows.length; ++row, start += block.hidden) {
    const float* values = block.values + row * block.stride;
    const Vector mean = means[row];
    const Vector inverse = inverses[row];
    ForEachVector(block.hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector value = (Read(values + i) - mean) * inverse;
      const Vector result = hn::MulAdd(value, Read(gain + i, count),
                                       bias != nullptr ? Read(bias + i, count) : Zeros());
      Write(value, normalized + start + i, count);
      if (out != nullptr) Write(result, out + start + i, count);
      if (operand != nullptr) Write(result, operand + start + i, count);
    });
  }
}

template <typename T>
void ForwardRowsAs(const AddNormArgs& args, const Share& share) {
  Arena arena(share.scratch);
  const Block block(arena, args.residual.cols);
  BlockMask mask(args.dropout, block);
  ByRow means;
  ByRow inverses;
  Vector sums[kMostBlockRows];
  ForEachBlock(share, block, [&](RowSpan rows) DEEPPIPE_INLINED {
    const auto copy_sums = [&](const Tensor& to) DEEPPIPE_INLINED {
      const Tensor values =
          Tensor::Dense(block.values, DType::kF32, rows.length, static_cast<int>(block.stride));
      if (to) CopyBlock(values.Cols(0, block.hidden), to.Rows(rows.first, rows.length));
    };
    if (args.branch) mask.Draw(rows);
    (args.branch ? SumRows<T, true> : SumRows<T, false>)(args, rows, block, mask, sums);
    copy_sums(args.sum);
    if (!args.gain) {
      copy_sums(args.out);
      copy_sums(args.operand);
      return;
    }
    if (args.bias) means.Average(sums, rows.length, block.hidden);
    SumSquaredDeviations(rows.length, block, means, sums);
    inverses.Average(sums, rows.length, block.hidden, [&](Vector variance) DEEPPIPE_INLINED {
      return Splat(1) / hn::Sqrt(variance + Splat(args.epsilon));
    });
    std::copy_n(inverses.values, rows.length, args.inverse_deviation.Row<float>(rows.first));
    Normalize<T>(args, rows, block, means, inverses);
  });
}

void ForwardRows(const AddNormArgs& args, const Share& share) {
  const bool bf16 = args.branch.dtype == DType::kBf16 || args.operand.dtype == DType::kBf16 ||
                    args.normalized.dtype == DType::kBf16;
  (bf16 ? ForwardRowsAs<Bf16> : ForwardRowsAs<float>)(args, share);
}

// With g = gain * d_out, the gradient of a row's sum is (g - mean - normalized * projection) times
// its inverse deviation.
struct RowMeans {
  ByRow mean;
  ByRow projection;
};

// Also adds the rows' terms of d_gain and d_bias to `partial`.
template <typename T, int kRows>
HWY_INLINE void ReduceGroup(const AddNormBackwardArgs& args, int first, float* partial,
                            Vector* all_sums, Vector* all_projections) {
  const int64_t hidden = args.d_out.cols;
  const float* d_out = args.d_out.Row<float>(first);
  const T* normalized = args.normalized.Row<T>(first);
  const float* gains = args.gain.Row<float>();
  Vector sums[kRows];
  Vector projections[kRows];
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED { sums[row] = projections[row] = Zeros(); });
  ForEachVector(args.d_out.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const Vector gain = Read(gains + i, count);
    float* pair = partial + kPartials * i;
    Vector d_gain = Read(pair);
    Vector d_bias = Read(pair + kLanes);
    int64_t at = i;
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
      // Otherwise the compiler keeps a pointer to each row of each tensor, in memory.
      asm("" : "+r"(at));
      const Vector d = Read(d_out + at, count);
      const Vector product = d * Read(normalized + at, count);
      sums[row] = hn::MulAdd(d, gain, sums[row]);
      projections[row] = hn::MulAdd(product, gain, projections[row]);
      d_gain += product;
      d_bias += d;
      at += hidden;
    });
    Write(d_gain, pair);
    Write(d_bias, pair + kLanes);
  });
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
    all_sums[row] = sums[row];
    all_projections[row] = projections[row];
  });
}

template <typename T>
HWY_NOINLINE void ReduceRows(const AddNormBackwardArgs& args, RowSpan rows, float* partial,
                             RowMeans& means) {
  Vector sums[kMostBlockRows];
  Vector projections[kMostBlockRows];
  int row = 0;
  for (; row + kGroup <= rows.length; row += kGroup) {
    ReduceGroup<T, kGroup>(args, rows.first + row, partial, sums + row, projections + row);
  }
  for (; row < rows.length; ++row) {
    ReduceGroup<T, 1>(args, rows.first + row, partial, sums + row, projections + row);
  }
  if (args.d_bias) means.mean.Average(sums, rows.length, args.d_out.cols);
  means.projection.Average(projections, rows.length, args.d_out.cols);
}

// The row's term of d_gate.
template <typename T>
float GateTerm(const AddNormBackwardArgs& args, int row, const uint8_t* bits) {
  const auto* d_out = args.d_out.Row<float>(row);
  const T* branch = args.branch.Row<T>(row);
  Vector sum = Zeros();
  ForEachVector(args.d_out.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const Vector d = Read(d_out + i, count) * Splat(args.dropout.scale);
    sum = hn::MulAdd(hn::IfThenElseZero(KeptLanes(bits, i), d), Read(branch + i, count), sum);
  });
  return Total(sum);
}

// Finds the gradient of each sum, and passes it on to the two terms.
template <typename T, bool kNorm>
HWY_NOINLINE void PassBack(const AddNormBackwardArgs& args, RowSpan rows, const RowMeans& means,
                           const BlockMask& mask, float* partial) {
  const int hidden = args.d_out.cols;
  const Vector alpha = Splat(args.alpha);
  const Vector scale = Splat(GateOf(args.gate) * args.dropout.scale);
  const float* d_out = args.d_out.Row<float>(rows.first);
  const float* gains = args.gain.Row<float>();
  const float* inverses = RowOrNull<float>(args.inverse_deviation, rows.first);
  const T* normalized = RowOrNull<T>(args.normalized, rows.first);
  const float* d_sum = RowOrNull<float>(args.d_sum, rows.first);
  auto* d_residual = RowOrNull<float>(args.d_residual, rows.first);
  T* d_branch = RowOrNull<T>(args.d_branch, rows.first);
  const int64_t mask_stride = mask.stride();
  ForEachVector(hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const Vector gain = kNorm ? Read(gains + i, count) : Zeros();
    const uint8_t* bits = mask.Row(0);
    Vector total = Zeros();
    for (int64_t row = 0, at = i; row < rows.length; ++row, at += hidden, bits += mask_stride) {
      Vector d = Read(d_out + at, count);
      if constexpr (kNorm) {
        d = Splat(inverses[row]) * hn::NegMulAdd(Read(normalized + at, count),
                                                 means.projection[row],
                                                 hn::MulSub(d, gain, means.mean[row]));
        if (d_sum != nullptr) d += Read(d_sum + at, count);
      }
      if (d_residual != nullptr) Write(d * alpha, d_residual + at, count);
      if (d_branch == nullptr) continue;
      const Vector value = hn::IfThenElseZero(KeptLanes(bits, i), d * scale);
      Write(value, d_branch + at, count);
      total += value;
    }
    float* sum = partial + kPartials * i + 2 * int64_t{kLanes};
    Write(Read(sum) + total, sum);
  });
}

template <typename T>
void BackwardRowsAs(const AddNormBackwardArgs& args, const Share& share, float* partial) {
  Arena arena(share.scratch);
  const Block block(arena, args.d_out.cols);
  BlockMask mask(args.dropout, block);
  RowMeans means;
  std::fill_n(partial, kPartials * RoundUp(block.hidden, kLanes), 0.0F);
  ForEachBlock(share, block, [&](RowSpan rows) DEEPPIPE_INLINED {
    if (args.d_branch || args.gate) mask.Recall(rows);
    if (args.gain) ReduceRows<T>(args, rows, partial, means);
    for (int row = 0; row < rows.length && args.gate; ++row) {
      *partial += GateTerm<T>(args, rows.first + row, mask.Row(row));
    }
    (args.gain ? PassBack<T, true> : PassBack<T, false>)(args, rows, means, mask, partial);
  });
}

void BackwardRows(const AddNormBackwardArgs& args, const Share& share, float* partial) {
  const bool bf16 = args.branch.dtype == DType::kBf16 || args.d_branch.dtype == DType::kBf16 ||
                    args.normalized.dtype == DType::kBf16;
  (bf16 ? BackwardRowsAs<Bf16> : BackwardRowsAs<float>)(args, share, partial);
}

void AddPartial(const AddNormBackwardArgs& args, const float* partial) {
  if (args.gate) *args.d_gate.Row<float>() += *partial;
  for (const Tensor& sum : {args.d_gain, args.d_bias, args.d_branch_bias}) {
    auto* to = sum.Row<float>();
    ForEachVector(sum ? sum.cols : 0, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      Write(Read(to + i, count) + Read(partial + kPartials * i), to + i, count);
    });
    partial += kLanes;
  }
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(ForwardRows);
HWY_EXPORT(BackwardRows);
HWY_EXPORT(AddPartial);

// Sums over rows are taken in blocks that the row count alone fixes, and then added in order.
constexpr int kLeastBlockRows = 64;
constexpr int kMostBlocks = 64;

int64_t PartialSize(int hidden) { return HWY_NAMESPACE::kPartials * RoundUp(hidden, kMaxLanes); }

}  // namespace

int64_t AddNormScratchBytes(const Extents& extents) {
  Arena counter;
  const HWY_NAMESPACE::Block block(counter, extents.widest_norm());
  return counter.used();
}

int64_t AddNormPartialSums(const Extents& extents) {
  return kMostBlocks * PartialSize(extents.widest_norm());
}

void AddNorm(const AddNormArgs& args, ThreadPool& pool) {
  pool.Run(args.residual.rows, args.residual.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(ForwardRows)(args, share);
  });
}

void AddNormBackward(const AddNormBackwardArgs& args, float* partial_sums, ThreadPool& pool) {
  const int rows = args.d_out.rows;
  const int block_rows = std::max(kLeastBlockRows, static_cast<int>(CeilDiv(rows, kMostBlocks)));
  const int blocks = static_cast<int>(CeilDiv(rows, block_rows));
  const int64_t size = PartialSize(args.d_out.cols);
  pool.Run(blocks, args.d_out.size(), [&](const Share& share) {
    for (int block = share.first; block < share.last; ++block) {
      const Share part = {.first = block * block_rows,
                          .last = std::min(rows, (block + 1) * block_rows),
                          .scratch = share.scratch};
      HWY_DYNAMIC_DISPATCH(BackwardRows)(args, part, partial_sums + block * size);
    }
  });
  pool.Run(1, 0, [&](const Share& /*share*/) {
    const auto add = HWY_DYNAMIC_DISPATCH(AddPartial);
    for (int block = 0; block < blocks; ++block) add(args, partial_sums + block * size);
  });
}

}  // namespace deeppipe::cpu
#endif
