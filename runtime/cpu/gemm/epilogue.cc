// The pass after a GEMM: bias, activation and rounding.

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

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(FinishRows);

}  // namespace

void Finish(const Product& product, const Tensor& sums) {
  HWY_DYNAMIC_DISPATCH(FinishRows)(product, sums);
}

}  // namespace deeppipe::cpu
#endif
