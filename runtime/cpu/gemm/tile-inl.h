// The innermost loop of every matrix product: a tile of sums that stays in registers.
#if defined(DEEPPIPE_CPU_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_TILE_INL_H
#undef DEEPPIPE_CPU_TILE_INL_H
#else
#define DEEPPIPE_CPU_TILE_INL_H
#endif

#include "runtime/cpu/gemm/words-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

// Twelve sums, two vectors of b and one of a fit AVX2's sixteen registers, and keep two FMA units
// with a latency of four cycles busy. AVX-512 has twice the registers.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kPanelCols / kLanes;

// sum[i][j] = a[i * a_row + k * a_step] * b[k * b_step + j], added in ascending k < depth.
// Both factors are words; a's strides are in bytes.
struct Factors {
  const void* a;
  int64_t a_row;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  int depth;

  Factors FromRow(int row) const {
    return {static_cast<const std::byte*>(a) + row * a_row, a_row, a_step, b, b_step, depth};
  }
};

template <typename Term, int kRows, int kVectors>
struct Tile {
  Vector sums[kRows][kVectors];

  // Calls body(sum, row, col) for each vector.
  template <typename Body>
  HWY_INLINE void ForEach(const Body& body) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) body(sums[row][v], row, v * kLanes);
    }
  }

  HWY_INLINE void Clear() {
    ForEach([](Vector& sum, int /*row*/, int /*col*/) DEEPPIPE_INLINED { sum = Zeros(); });
  }

  // Adds the terms of one k.
  HWY_INLINE void Step(const std::byte* a, int64_t a_row, const float* b) {
    Vector right[kVectors];
    Repeat<kVectors>([&](int64_t v) DEEPPIPE_INLINED { right[v] = Read(b + v * kLanes); });
    ForEach([&](Vector& sum, int row, int col) DEEPPIPE_INLINED {
      const std::byte* word = a + row * a_row;
      sum = kVectors == 1 ? MulAddWordAt<Term>(word, right[0], sum)
                          : MulAddWords<Term>(SplatWord(word), right[col / kLanes], sum);
    });
  }

  // Adds the terms of the next `depth` values of k, and moves `factors` past them. It calls
  // each_turn() before each.
  template <typename EachTurn>
  HWY_INLINE void Add(Factors& factors, int depth, const EachTurn& each_turn) {
    const auto* a = static_cast<const std::byte*>(factors.a);
    for (int left = depth; left > 0; --left, a += factors.a_step, factors.b += factors.b_step) {
      each_turn();
      Step(a, factors.a_row, factors.b);
    }
    factors.a = a;
    factors.depth -= depth;
  }
};

// The height of the next tile. A tile of one or two rows waits on latency, so the last two share.
HWY_INLINE int NextTileRows(int left, int most = kTileRows) {
  if (left <= most) return left;
  return left < 2 * most ? (left + 1) / 2 : most;
}

// Calls body(rows) with `rows` as a compile-time constant.
template <int kRows = kTileRows, typename Body>
HWY_INLINE void WithTileRows(int rows, const Body& body) {
  if (kRows == 1 || rows == kRows) {
    body(std::integral_constant<int, kRows>());
  } else if constexpr (kRows > 1) {
    WithTileRows<kRows - 1>(rows, body);
  }
}

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
