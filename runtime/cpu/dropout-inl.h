// Computes the dropout masks that runtime/dropout.h defines, with vector instructions.
#if defined(DEEPPIPE_CPU_DROPOUT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_DROPOUT_INL_H
#undef DEEPPIPE_CPU_DROPOUT_INL_H
#else
#define DEEPPIPE_CPU_DROPOUT_INL_H
#endif

#include "runtime/cpu/simd-inl.h"
#include "runtime/dropout.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR

template <int kRows>
void DrawTogether(const Dropout& dropout, uint32_t first, int cols, uint16_t* draws) {
  for (uint32_t row = first; row < first + kRows; ++row, draws += DrawsPerRow(cols)) {
    for (int col = 0; col < cols; col += kDrawsPerBlock) {
      const auto block = DropoutDraws(*dropout.batch, dropout.site, row, col / kDrawsPerBlock);
      for (int i = 0; i < kDrawsPerBlock; ++i) draws[col + i] = DrawAt(block, i);
    }
  }
}

#else

// Philox's four words, each in the low half of a 64-bit lane. The high halves are ignored.
struct Philox {
  using Tag = hn::Repartition<uint64_t, Floats>;
  using Words = hn::Vec<Tag>;
  static constexpr Tag kTag{};
  static constexpr hn::Repartition<uint32_t, Floats> kHalfWords{};
  static constexpr int kBlocks = kLanes / 2;

  Words word0, word1, word2, word3;

  static HWY_INLINE Words Splat(uint32_t word) {
    return hn::BitCast(kTag, hn::Set(kHalfWords, word));
  }

  HWY_INLINE void Round(Words key0, Words key1) {
    const Words product0 =
        hn::MulEven(hn::BitCast(kHalfWords, word0), hn::Set(kHalfWords, PHILOX_M4x32_0));
    const Words product1 =
        hn::MulEven(hn::BitCast(kHalfWords, word2), hn::Set(kHalfWords, PHILOX_M4x32_1));
    word0 = hn::ShiftRight<32>(product1) ^ (word1 ^ key0);
    word1 = product1;
    word2 = hn::ShiftRight<32>(product0) ^ (word3 ^ key1);
    word3 = product0;
  }

  static HWY_INLINE Words Join(Words low, Words high) {
    return hn::BitCast(kTag, hn::OddEven(hn::BitCast(kHalfWords, hn::ShiftLeft<32>(high)),
                                         hn::BitCast(kHalfWords, low)));
  }

  HWY_INLINE void Store(uint16_t* draws) const {
    hn::StoreInterleaved2(Join(word0, word1), Join(word2, word3), kTag,
                          reinterpret_cast<uint64_t*>(draws));
  }
};

// The rows' counters are independent, which hides the latency of the multiplications.
template <int kRows>
HWY_INLINE void DrawTogether(const Dropout& dropout, uint32_t first, int cols, uint16_t* draws) {
  constexpr int kDraws = Philox::kBlocks * kDrawsPerBlock;
  constexpr Philox::Tag kTag;
  const BatchHeader batch = *dropout.batch;
  Philox::Words blocks = hn::Iota(kTag, 0);
  for (int col = 0; col < cols; col += kDraws, blocks = blocks + hn::Set(kTag, Philox::kBlocks)) {
    Philox rows[kRows];
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
      rows[row] = {blocks, Philox::Splat(first + row), Philox::Splat(dropout.site),
                   Philox::Splat(batch.microbatch)};
    });
    Repeat<kPhiloxRounds>([&](uint32_t round) DEEPPIPE_INLINED {
      const Philox::Words key0 = Philox::Splat(batch.dropout_key[0] + round * PHILOX_W32_0);
      const Philox::Words key1 = Philox::Splat(batch.dropout_key[1] + round * PHILOX_W32_1);
      Repeat<kRows>([&](int row) DEEPPIPE_INLINED { rows[row].Round(key0, key1); });
    });
    Repeat<kRows>([&](int row)
                      DEEPPIPE_INLINED { rows[row].Store(draws + row * DrawsPerRow(cols) + col); });
  }
}

#endif

// Draws rows [first, first + rows), DrawsPerRow(cols) apart, unless dropout is off.
inline void DrawRows(const Dropout dropout, int first, int rows, int cols, uint16_t* draws) {
  if (dropout.threshold == 0) return;
  constexpr int kTogether = kAvx512 ? 4 : 2;
  const int grouped = rows - rows % kTogether;
  for (int row = 0; row < grouped; row += kTogether) {
    DrawTogether<kTogether>(dropout, first + row, cols, draws + row * DrawsPerRow(cols));
  }
  for (int row = grouped; row < rows; ++row) {
    DrawTogether<1>(dropout, first + row, cols, draws + row * DrawsPerRow(cols));
  }
}

// Turns draws into factors: `scale` where an element is kept, and 0 where it is dropped.
// A threshold of 0 keeps every element, whatever the draws hold.
class Mask {
 public:
  HWY_INLINE Mask(const Dropout& dropout, float scale)
      : threshold_(hn::Set(kInts, static_cast<int32_t>(dropout.threshold))),
        kept_(Splat(scale * dropout.scale)) {}

  HWY_INLINE Vector At(const uint16_t* draws) const {
    const auto wide = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint16_t, Floats>(), draws));
    return hn::IfThenZeroElse(hn::RebindMask(kFloats, wide < threshold_), kept_);
  }

 private:
  hn::Vec<hn::RebindToSigned<Floats>> threshold_;
  Vector kept_;
};

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
