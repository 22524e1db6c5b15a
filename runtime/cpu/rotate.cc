// Rotary positions, in both directions.

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/rotate.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/blocks-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

template <typename From, typename To>
void RotateRowsAs(const RotateArgs args, const Share& share) {
  const int half = args.table.cols / 2;
  const Vector sign = Splat(args.inverse ? -1 : 1);
  for (int row = share.first; row < share.last; ++row) {
    const auto* angles = args.table.Row<float>(args.positions[row]);
    for (int head = 0; head < args.from.cols; head += 2 * half) {
      const From* from = args.from.Row<From>(row) + head;
      To* to = args.to.Row<To>(row) + head;
      ForEachVector(half, [&](int64_t i, auto count) DEEPPIPE_INLINED {
        const Vector cosine = Read(angles + i, count);
        const Vector sine = sign * Read(angles + half + i, count);
        const Vector x = Read(from + i, count);
        const Vector y = Read(from + half + i, count);
        Write(hn::NegMulAdd(y, sine, x * cosine), to + i, count);
        Write(hn::MulAdd(x, sine, y * cosine), to + half + i, count);
      });
    }
  }
}

template <typename From, typename To>
void MoveRowsAs(const RotateArgs& args, const Share& share) {
  if (args.table) return RotateRowsAs<From, To>(args, share);
  const int rows = share.last - share.first;
  CopyBlockAs<From, To>(args.from.Rows(share.first, rows), args.to.Rows(share.first, rows));
}

void RotateRows(const RotateArgs& args, const Share& share) {
  const bool to_bf16 = args.to.dtype == DType::kBf16;
  if (args.from.dtype == DType::kBf16) {
    (to_bf16 ? MoveRowsAs<Bf16, Bf16> : MoveRowsAs<Bf16, float>)(args, share);
  } else {
    (to_bf16 ? MoveRowsAs<float, Bf16> : MoveRowsAs<float, float>)(args, share);
  }
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(RotateRows);

}  // namespace

void Rotate(const RotateArgs& args, ThreadPool& pool) {
  pool.Run(args.from.rows, args.from.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(RotateRows)(args, share);
  });
}

}  // namespace deeppipe::cpu
#endif
