// Dropout, the residual sum and a norm in one pass over memory, and their gradients.

#include "runtime/arena.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/add_norm.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// The rows of a group advance together, a vector of columns at a time. They are independent, so the
// processor overlaps their long chains of sums, roots and quotients, and they share each branch.
constexpr int kGroup = kAvx512 ? 8 : 4;
constexpr int kLargestGroup = 8;
// A block of rows has partial sums for d_gain, d_bias and d_branch_bias, whose vectors alternate.
// Where there is a gate, there is no gain, and d_gate's sum is the first float.
constexpr int kPartials = 3;

// A group's rows, in the first level of cache.
struct Group {
  Group(Arena& arena, int width)
      : hidden(width),
        all_values(arena.Take<float>(kLargestGroup * RoundUp(width, kMaxLanes))),
        all_draws(arena.Take<uint16_t>(kLargestGroup * DrawsPerRow(width))) {}

  // Both are padded to whole vectors. The rows' vectors of values alternate.
  float* Values(int row, int64_t col) const {
    return all_values + col * kGroup + int64_t{row} * kLanes;
  }
  uint16_t* Draws(int row) const { return all_draws + row * DrawsPerRow(hidden); }

  int hidden;
  float* all_values;
  uint16_t* all_draws;
};

// Calls body(first, rows) for whole groups and then for single rows, with `rows` a constant.
template <typename Body>
HWY_INLINE void ForEachGroup(const Share& share, const Body& body) {
  int first = share.first;
  for (; first + kGroup <= share.last; first += kGroup) {
    body(first, std::integral_constant<int, kGroup>());
  }
  for (; first < share.last; ++first) body(first, std::integral_constant<int, 1>());
}

// A group's rows of a dense tensor, at one vector of columns.
template <typename T, typename Count>
struct Column {
  HWY_INLINE Vector operator[](int row) const { return Read(data + row * stride, count); }
  HWY_INLINE void Set(int row, Vector value) const { Write(value, data + row * stride, count); }

  T* data;
  int64_t stride;
  Count count;
};

// The rows from `first` of tensors that are `hidden` wide.
struct Rows {
  template <typename T, typename Count>
  HWY_INLINE Column<T, Count> Of(const Tensor& tensor, int64_t col, Count count) const {
    return {tensor.Row<T>() + first * hidden + col, hidden, count};
  }

  int64_t first;
  int64_t hidden;
};

HWY_INLINE float GateOf(const Tensor& gate) { return gate ? *gate.Row<float>() : 1; }

HWY_INLINE Vector Mean(Vector sums, int count) {
  return hn::SumOfLanes(kFloats, sums) * Splat(1 / static_cast<float>(count));
}

// Leaves the sums in the group's values, and the means that the norm subtracts in `means`.
template <typename T, int kRows>
HWY_INLINE void SumRows(const AddNormArgs& args, Rows rows, const Group& group, Vector* means) {
  const Mask mask(args.dropout, GateOf(args.gate));
  const Vector alpha = Splat(args.alpha);
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED { means[row] = Zeros(); });
  ForEachVector(group.hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const auto residual = rows.Of<float>(args.residual, i, count);
    Vector sums[kRows];
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED { sums[row] = alpha * residual[row]; });
    if (args.branch) {
      const auto branch = rows.Of<T>(args.branch, i, count);
      Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
        sums[row] = hn::MulAdd(branch[row], mask.At(group.Draws(row) + i), sums[row]);
      });
    }
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
      Write(sums[row], group.Values(row, i));
      means[row] += sums[row];
    });
  });
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
    means[row] = args.bias ? Mean(means[row], group.hidden) : Zeros();
  });
}

template <int kRows>
HWY_INLINE void InvertDeviations(const Group& group, float epsilon, const Vector* means,
                                 Vector* inverses) {
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED { inverses[row] = Zeros(); });
  ForEachVector(group.hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
      const Vector centred = FirstOf(Read(group.Values(row, i)) - means[row], count, Zeros());
      inverses[row] = hn::MulAdd(centred, centred, inverses[row]);
    });
  });
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
    inverses[row] = Splat(1) / hn::Sqrt(Mean(inverses[row], group.hidden) + Splat(epsilon));
  });
}

template <typename T, int kRows>
HWY_INLINE void ForwardGroup(const AddNormArgs& args, int first, const Group& group,
                             const Drawer& drawer) {
  const Rows rows = {first, group.hidden};
  Vector means[kRows];
  Vector inverses[kRows];
  if (args.branch) drawer.Draw<kRows>(first, group.hidden, group.all_draws);
  SumRows<T, kRows>(args, rows, group, means);
  InvertDeviations<kRows>(group, args.epsilon, means, inverses);
  if (args.gain) {
    float* kept = args.inverse_deviation.Row<float>(first);
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED { kept[row] = hn::GetLane(inverses[row]); });
  }
  ForEachVector(group.hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    Vector results[kRows];
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED { results[row] = Read(group.Values(row, i)); });
    if (args.gain) {
      const Vector gain = Read(args.gain.Row<float>() + i, count);
      const Vector bias = args.bias ? Read(args.bias.Row<float>() + i, count) : Zeros();
      const auto normalized = rows.Of<T>(args.normalized, i, count);
      Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
        const Vector value = (results[row] - means[row]) * inverses[row];
        normalized.Set(row, value);
        results[row] = hn::MulAdd(value, gain, bias);
      });
    }
    const auto write = [&](const auto& to) DEEPPIPE_INLINED {
      Repeat<kRows>([&](int row) DEEPPIPE_INLINED { to.Set(row, results[row]); });
    };
    if (args.out) write(rows.Of<float>(args.out, i, count));
    if (args.operand) write(rows.Of<T>(args.operand, i, count));
  });
}

// `args` is a copy, so that the compiler knows that no store changes it.
template <typename T>
void ForwardRowsAs(const AddNormArgs args, const Share& share) {
  Arena arena(share.scratch);
  const Group group(arena, args.residual.cols);
  const Drawer drawer(args.dropout);
  ForEachGroup(share, [&](int first, auto rows)
                          DEEPPIPE_INLINED { ForwardGroup<T, rows>(args, first, group, drawer); });
}

void ForwardRows(const AddNormArgs& args, const Share& share) {
  const bool bf16 = args.branch.dtype == DType::kBf16 || args.operand.dtype == DType::kBf16 ||
                    args.normalized.dtype == DType::kBf16;
  (bf16 ? ForwardRowsAs<Bf16> : ForwardRowsAs<float>)(args, share);
}

// With g = gain * d_out, the gradient of a row's sum is (g - mean - normalized * projection) times
// its inverse deviation.
struct RowMeans {
  Vector mean;
  Vector projection;
};

// Also adds the rows' terms of d_gain and d_bias to `partial`.
template <typename T, int kRows>
HWY_INLINE void ReduceRows(const AddNormBackwardArgs& args, Rows rows, float* partial,
                           RowMeans* means) {
  const int hidden = args.d_out.cols;
  ForEachVector(hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const auto d_out = rows.Of<float>(args.d_out, i, count);
    const auto normalized = rows.Of<T>(args.normalized, i, count);
    const Vector gain = Read(args.gain.Row<float>() + i, count);
    float* pair = partial + kPartials * i;
    Vector d_gain = Read(pair);
    Vector d_bias = Read(pair + kLanes);
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
      const Vector d = d_out[row];
      const Vector product = d * normalized[row];
      means[row].mean = hn::MulAdd(d, gain, means[row].mean);
      means[row].projection = hn::MulAdd(product, gain, means[row].projection);
      d_gain += product;
      d_bias += d;
    });
    Write(d_gain, pair);
    Write(d_bias, pair + kLanes);
  });
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
    means[row] = {args.d_bias ? Mean(means[row].mean, hidden) : Zeros(),
                  Mean(means[row].projection, hidden)};
  });
}

// The row's term of d_gate.
template <typename T>
float GateTerm(const AddNormBackwardArgs& args, int row, const uint16_t* draws) {
  const auto* d_out = args.d_out.Row<float>(row);
  const T* branch = args.branch.Row<T>(row);
  const Mask mask(args.dropout, 1);
  Vector sum = Zeros();
  ForEachVector(args.d_out.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    sum = hn::MulAdd(Read(d_out + i, count) * mask.At(draws + i), Read(branch + i, count), sum);
  });
  return Total(sum);
}

template <typename T, int kRows>
HWY_INLINE void BackwardGroup(const AddNormBackwardArgs& args, int first, const Group& group,
                              const Drawer& drawer, float* partial) {
  const Rows rows = {first, group.hidden};
  if (args.d_branch || args.gate) drawer.Draw<kRows>(first, group.hidden, group.all_draws);
  RowMeans means[kRows];
  Repeat<kRows>([&](int row) DEEPPIPE_INLINED { means[row] = {Zeros(), Zeros()}; });
  if (args.gain) ReduceRows<T, kRows>(args, rows, partial, means);
  for (int row = 0; row < kRows && args.gate; ++row) {
    *partial += GateTerm<T>(args, first + row, group.Draws(row));
  }
  const Mask mask(args.dropout, GateOf(args.gate));
  ForEachVector(group.hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const auto d_out = rows.Of<float>(args.d_out, i, count);
    Vector d[kRows];
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED { d[row] = d_out[row]; });
    if (args.gain) {
      const Vector gain = Read(args.gain.Row<float>() + i, count);
      const auto normalized = rows.Of<T>(args.normalized, i, count);
      const float* inverses = args.inverse_deviation.Row<float>(first);
      Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
        d[row] = Splat(inverses[row]) * hn::NegMulAdd(normalized[row], means[row].projection,
                                                      hn::MulSub(d[row], gain, means[row].mean));
      });
    }
    if (args.d_branch) {
      const auto d_branch = rows.Of<T>(args.d_branch, i, count);
      float* sum = partial + kPartials * i + 2 * int64_t{kLanes};
      Vector total = Zeros();
      Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
        const Vector value = d[row] * mask.At(group.Draws(row) + i);
        d_branch.Set(row, value);
        total += Rounded<T>(value);
      });
      Write(Read(sum) + total, sum);
    }
    if (!args.d_residual) return;
    const auto d_residual = rows.Of<float>(args.d_residual, i, count);
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED { d[row] *= Splat(args.alpha); });
    if (args.accumulate) {
      Repeat<kRows>([&](int row) DEEPPIPE_INLINED { d[row] += d_residual[row]; });
    }
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED { d_residual.Set(row, d[row]); });
  });
}

template <typename T>
void BackwardRowsAs(const AddNormBackwardArgs args, const Share& share, float* partial) {
  Arena arena(share.scratch);
  const Group group(arena, args.d_out.cols);
  const Drawer drawer(args.dropout);
  std::fill_n(partial, kPartials * RoundUp(group.hidden, kLanes), 0.0F);
  ForEachGroup(share, [&](int first, auto rows) DEEPPIPE_INLINED {
    BackwardGroup<T, rows>(args, first, group, drawer, partial);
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
  const HWY_NAMESPACE::Group group(counter, extents.hidden);
  return counter.used();
}

int64_t AddNormPartialSums(const Extents& extents) {
  return kMostBlocks * PartialSize(extents.hidden);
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
