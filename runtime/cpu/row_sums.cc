// Sums a matrix's rows, for the gradient of a bias.

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/row_sums.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// Two vectors at a time, which in bf16 are one cache line. Each has two chains of additions.
template <typename T>
void AddRowsAs(const Tensor operand, float* sum) {
  const auto add = [&](int64_t col, auto vectors, auto count) DEEPPIPE_INLINED {
    constexpr int kVectors = decltype(vectors)::value;
    // It takes fewer instructions to part the even columns from the odd than to widen each half.
    constexpr bool kEvenAndOdd = kVectors == 2 && kLanes > 1 && std::is_same_v<T, Bf16>;
    Vector totals[2][2] = {{Zeros(), Zeros()}, {Zeros(), Zeros()}};
    const auto add_row = [&](int row, Vector* chain) DEEPPIPE_INLINED {
      const T* from = operand.Row<T>(row) + col;
      if constexpr (kEvenAndOdd) {
        const auto pairs = hn::LoadU(kInts, reinterpret_cast<const int32_t*>(from));
        chain[0] += hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs));
        chain[1] += hn::BitCast(kFloats, hn::And(pairs, hn::Set(kInts, ~0xFFFF)));
      } else {
        Repeat<kVectors>([&](int64_t v)
                             DEEPPIPE_INLINED { chain[v] += Read(from + v * kLanes, count); });
      }
    };
    for (int row = 0; row + 1 < operand.rows; row += 2) {
      add_row(row, totals[0]);
      add_row(row + 1, totals[1]);
    }
    if (operand.rows % 2 != 0) add_row(operand.rows - 1, totals[0]);
    float columns[2 * kLanes];
    const Vector both[2] = {totals[0][0] + totals[1][0], totals[0][1] + totals[1][1]};
    if constexpr (kEvenAndOdd) hn::StoreInterleaved2(both[0], both[1], kFloats, columns);
    Repeat<kVectors>([&](int64_t v) DEEPPIPE_INLINED {
      float* to = sum + col + v * kLanes;
      Write((kEvenAndOdd ? Read(columns + v * kLanes) : both[v]) + Read(to, count), to, count);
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

HWY_EXPORT(AddAllRows);

}  // namespace

void AddRows(const Tensor& operand, const Tensor& sum, ThreadPool& pool) {
  constexpr int kStripCols = 64;
  if (!sum) return;
  const auto strips = static_cast<int>(CeilDiv(operand.cols, kStripCols));
  pool.Run(strips, operand.size() / 8, [&](const Share& share) {
    const int first = share.first * kStripCols;
    const int count = std::min(share.last * kStripCols, operand.cols) - first;
    HWY_DYNAMIC_DISPATCH(AddAllRows)(operand.Cols(first, count), sum.Row<float>() + first);
  });
}

}  // namespace deeppipe::cpu
#endif
