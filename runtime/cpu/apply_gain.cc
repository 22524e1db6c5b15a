// A norm's gain and bias, applied again to the values that it kept.

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/apply_gain.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
void ApplyToRowsAs(const ApplyGainArgs args, const Share& share) {
  for (int row = share.first; row < share.last; ++row) {
    ForEachVector(args.out.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector gain = Read(args.gain.Row<float>() + i, count);
      const Vector bias = args.bias ? Read(args.bias.Row<float>() + i, count) : Zeros();
      Write(hn::MulAdd(Read(args.normalized.Row<T>(row) + i, count), gain, bias),
            args.out.Row<T>(row) + i, count);
    });
  }
}

void ApplyToRows(const ApplyGainArgs& args, const Share& share) {
  (args.out.dtype == DType::kBf16 ? ApplyToRowsAs<Bf16> : ApplyToRowsAs<float>)(args, share);
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(ApplyToRows);

}  // namespace

void ApplyGain(const ApplyGainArgs& args, ThreadPool& pool) {
  pool.Run(args.out.rows, args.out.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(ApplyToRows)(args, share);
  });
}

}  // namespace deeppipe::cpu
#endif
