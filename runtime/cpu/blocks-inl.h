// Copies a block of a matrix, and converts its precision on the way if need be.
#if defined(DEEPPIPE_CPU_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_BLOCKS_INL_H
#undef DEEPPIPE_CPU_BLOCKS_INL_H
#else
#define DEEPPIPE_CPU_BLOCKS_INL_H
#endif

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

template <typename From, typename To>
void CopyBlockAs(const Tensor& from, const Tensor& to) {
  const int cols = from.cols;
  for (int row = 0; row < from.rows; ++row) {
    const From* source = from.Row<From>(row);
    To* target = to.Row<To>(row);
    ForEachVector(cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      Write(Read(source + i, count), target + i, count);
    });
  }
}

// At least one of the two is fp32.
inline void CopyBlock(const Tensor& from, const Tensor& to) {
  if (from.dtype == DType::kBf16) {
    CopyBlockAs<Bf16, float>(from, to);
  } else if (to.dtype == DType::kBf16) {
    CopyBlockAs<float, Bf16>(from, to);
  } else {
    CopyBlockAs<float, float>(from, to);
  }
}

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
