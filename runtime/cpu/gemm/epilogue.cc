// The passes around a GEMM: bias, activation and rounding, and the bias's gradient.

#include "runtime/cpu/gemm/product.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/gemm/epilogue.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// The standard normal distribution at x.
struct Normal {
  Vector cumulative;
  Vector density;
};

// Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
HWY_INLINE Normal NormalAt(Vector x) {
  const Vector density = Splat(0.39894228F) * Exp2(x * x * Splat(-kLog2E / 2));
  const Vector t = Splat(1) / hn::MulAdd(hn::Abs(x), Splat(0.2316419F), Splat(1));
  Vector series = Splat(1.330274429F);
  series = hn::MulAdd(series, t, Splat(-1.821255978F));
  series = hn::MulAdd(series, t, Splat(1.781477937F));
  series = hn::MulAdd(series, t, Splat(-0.356563782F));
  series = hn::MulAdd(series, t, Splat(0.319381530F));
  const Vector tail = density * t * series;
  return {hn::IfThenElse(x < Zeros(), tail, Splat(1) - tail), density};
}

template <typename T>
HWY_INLINE void FinishForwardRow(const Product& product, int row, const float* sums) {
  const T* bias = product.bias.Row<T>();
  const Activation activation = product.activation;
  T* c = product.c.Row<T>(row);
  T* stored = product.pre_activation ? product.pre_activation.Row<T>(row) : c;
  ForEachVector(product.c.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    Vector value = Read(sums + i, count);
    if (bias != nullptr) value += Read(bias + i, count);
    if (activation == Activation::kRelu) value = hn::IfThenZeroElse(value < Zeros(), value);
    if (activation == Activation::kGelu) {
      Write(value, stored + i, count);
      value = Read(stored + i, count);
      value *= NormalAt(value).cumulative;
    }
    Write(value, c + i, count);
  });
}

template <typename T>
HWY_INLINE void FinishBackwardRow(const Product& product, int row, const float* sums) {
  const T* kept = product.kept.Row<T>(row);
  const bool relu = product.activation == Activation::kRelu;
  T* c = product.c.Row<T>(row);
  ForEachVector(product.c.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    const Vector x = Read(kept + i, count);
    Vector value = Read(sums + i, count);
    if (relu) {
      value = hn::IfThenElseZero(x > Zeros(), value);
    } else {
      const Normal normal = NormalAt(x);
      value *= hn::MulAdd(x, normal.density, normal.cumulative);
    }
    Write(value, c + i, count);
  });
}

template <typename T>
void FinishAs(const Product& product, const Tensor& sums) {
  for (int row = 0; row < sums.rows; ++row) {
    if (product.kept) {
      FinishBackwardRow<T>(product, row, sums.Row<float>(row));
    } else {
      FinishForwardRow<T>(product, row, sums.Row<float>(row));
    }
  }
}

void FinishRows(const Product& product, const Tensor& sums) {
  (product.c.dtype == DType::kBf16 ? FinishAs<Bf16> : FinishAs<float>)(product, sums);
}

// Two vectors at a time, which in bf16 are one cache line. Each has two chains of additions.
template <typename T>
void AddRowsAs(const Tensor operand, float* sum) {
  const auto add = [&](int64_t col, auto vectors, auto count) DEEPPIPE_INLINED {
    constexpr int kVectors = decltype(vectors)::value;
    Vector totals[2][2] = {{Zeros(), Zeros()}, {Zeros(), Zeros()}};
    const auto add_row = [&](int row, Vector* chain) DEEPPIPE_INLINED {
      Repeat<kVectors>([&](int64_t v) DEEPPIPE_INLINED {
        chain[v] += Read(operand.Row<T>(row) + col + v * kLanes, count);
      });
    };
    for (int row = 0; row + 1 < operand.rows; row += 2) {
      add_row(row, totals[0]);
      add_row(row + 1, totals[1]);
    }
    if (operand.rows % 2 != 0) add_row(operand.rows - 1, totals[0]);
    Repeat<kVectors>([&](int64_t v) DEEPPIPE_INLINED {
      float* to = sum + col + v * kLanes;
      Write(totals[0][v] + totals[1][v] + Read(to, count), to, count);
    });
  };
  int first = 0;
  for (; first + 2 * kLanes <= operand.cols; first += 2 * kLanes) {
    add(first, std::integral_constant<int, 2>(), Whole{});
  }
  ForEachVector(operand.cols - first, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    add(first + i, std::integral_constant<int, 1>(), count);
  });
}

void AddAllRows(const Tensor& operand, float* sum) {
  // A few rows at a time keep the reads near the order of memory.
  constexpr int kRows = 32;
  const auto add = operand.dtype == DType::kBf16 ? AddRowsAs<Bf16> : AddRowsAs<float>;
  for (int row = 0; row < operand.rows; row += kRows) {
    add(operand.Rows(row, std::min(kRows, operand.rows - row)), sum);
  }
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(FinishRows);
HWY_EXPORT(AddAllRows);

}  // namespace

void Finish(const Product& product, const Tensor& sums) {
  HWY_DYNAMIC_DISPATCH(FinishRows)(product, sums);
}

void AddRows(const Tensor& operand, const Tensor& sum) {
  HWY_DYNAMIC_DISPATCH(AddAllRows)(operand, sum.Row<float>());
}

}  // namespace deeppipe::cpu
#endif
