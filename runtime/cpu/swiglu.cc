// SwiGLU's gate, and its gradient.

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/swiglu.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector Sigmoid(Vector x) {
  return Splat(1) / (Splat(1) + Exp2(hn::Min(x * Splat(-kLog2E), Splat(120))));
}

template <typename T, bool kBackward>
void GateRowsAs(const SwiGluArgs args, const Share& share) {
  const int width = args.out.cols;
  for (int row = share.first; row < share.last; ++row) {
    const T* projected = args.projected.Row<T>(row);
    ForEachVector(width, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector gate = Read(projected + i, count);
      const Vector up = Read(projected + width + i, count);
      const Vector sigmoid = Sigmoid(gate);
      const Vector silu = gate * sigmoid;
      if constexpr (kBackward) {
        const Vector d_out = Read(args.d_out.Row<T>(row) + i, count);
        const Vector slope = hn::MulAdd(silu, Splat(1) - sigmoid, sigmoid);
        Write(d_out * up * slope, args.d_projected.Row<T>(row) + i, count);
        Write(d_out * silu, args.d_projected.Row<T>(row) + width + i, count);
      }
      Write(silu * up, args.out.Row<T>(row) + i, count);
    });
  }
}

void GateRows(const SwiGluArgs& args, const Share& share) {
  if (args.out.dtype == DType::kBf16) {
    (args.d_out ? GateRowsAs<Bf16, true> : GateRowsAs<Bf16, false>)(args, share);
  } else {
    (args.d_out ? GateRowsAs<float, true> : GateRowsAs<float, false>)(args, share);
  }
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(GateRows);

}  // namespace

void SwiGlu(const SwiGluArgs& args, ThreadPool& pool) {
  pool.Run(args.out.rows, args.projected.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(GateRows)(args, share);
  });
}

}  // namespace deeppipe::cpu
#endif
