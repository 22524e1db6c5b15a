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

class Drawer {
 public:
  explicit Drawer(const Dropout& dropout, uint32_t rows_per_token = 1)
      : dropout_(dropout), rows_per_token_(rows_per_token) {}

  template <int kRows>
  void Draw(uint32_t first, int cols, uint16_t* draws) const {
    if (dropout_.threshold == 0) return;
    first += dropout_.batch->first_row * rows_per_token_;
    for (uint32_t row = first; row < first + kRows; ++row, draws += DrawsPerRow(cols)) {
      for (int col = 0; col < cols; col += kDrawsPerBlock) {
        const auto block = DropoutDraws(*dropout_.batch, dropout_.site, row, col / kDrawsPerBlock);
        for (int i = 0; i < kDrawsPerBlock; ++i) draws[col + i] = DrawAt(block, i);
      }
    }
  }

 private:
  Dropout dropout_;
  uint32_t rows_per_token_;
};

#else

// Philox's four words, each in the low half of a 64-bit lane. The high halves are ignored.
struct PhiloxLanes {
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
        hn::MulEven(hn::BitCast(kHalfWords, word0), hn::Set(kHalfWords, kPhiloxFactor0));
    const Words product1 =
        hn::MulEven(hn::BitCast(kHalfWords, word2), hn::Set(kHalfWords, kPhiloxFactor1));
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

// Holds what all the rows of one site share.
class Drawer {
 public:
  explicit Drawer(const Dropout& dropout, uint32_t rows_per_token = 1)
      : active_(dropout.threshold != 0) {
    if (!active_) return;
    const BatchHeader& batch = *dropout.batch;
    first_row_ = batch.first_row * rows_per_token;
    site_ = PhiloxLanes::Splat(dropout.site);
    microbatch_ = PhiloxLanes::Splat(batch.microbatch);
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      keys_[round][0] = PhiloxLanes::Splat(batch.dropout_key[0] + round * kPhiloxBump0);
      keys_[round][1] = PhiloxLanes::Splat(batch.dropout_key[1] + round * kPhiloxBump1);
    }
  }

  // Draws kRows rows from `first`, DrawsPerRow(cols) apart, unless dropout is off. The rows'
  // counters are independent, which hides the latency of the multiplications.
  template <int kRows>
  HWY_NOINLINE void Draw(uint32_t first, int cols, uint16_t* draws) const {
    constexpr int kTogether = std::min(kRows, 4);
    constexpr int kDraws = PhiloxLanes::kBlocks * kDrawsPerBlock;
    constexpr PhiloxLanes::Tag kTag;
    static_assert(kRows % kTogether == 0);
    if (!active_) return;
    first += first_row_;
    for (int done = 0; done < kRows; done += kTogether) {
      PhiloxLanes::Words blocks = hn::Iota(kTag, 0);
      for (int col = 0; col < cols; col += kDraws) {
        PhiloxLanes rows[kTogether];
        Repeat<kTogether>([&](int row) DEEPPIPE_INLINED {
          rows[row] = {blocks, PhiloxLanes::Splat(first + done + row), site_, microbatch_};
        });
        Repeat<kPhiloxRounds>([&](int round) DEEPPIPE_INLINED {
          Repeat<kTogether>(
              [&](int row) DEEPPIPE_INLINED { rows[row].Round(keys_[round][0], keys_[round][1]); });
        });
        Repeat<kTogether>([&](int row) DEEPPIPE_INLINED {
          rows[row].Store(draws + (done + row) * DrawsPerRow(cols) + col);
        });
        blocks = blocks + hn::Set(kTag, PhiloxLanes::kBlocks);
      }
    }
  }

 private:
  PhiloxLanes::Words site_ = {};
  PhiloxLanes::Words microbatch_ = {};
  PhiloxLanes::Words keys_[kPhiloxRounds][2] = {};
  bool active_;
  uint32_t first_row_ = 0;
};

#endif

// Writes a bit for each of `count` draws, a multiple of 64, which is set if its element is kept.
HWY_INLINE void PackMask(const uint16_t* draws, int64_t count, uint32_t threshold, uint8_t* bits) {
#if HWY_TARGET == HWY_SCALAR
  std::fill_n(bits, count / 8, 0);
  for (int64_t i = 0; i < count; ++i) bits[i / 8] |= (draws[i] >= threshold ? 1 : 0) << (i % 8);
#else
  const hn::Repartition<uint16_t, Floats> tag;
  const auto dropped = hn::Set(tag, static_cast<uint16_t>(threshold - 1));
  for (int64_t i = 0; i < count; i += int64_t{2} * kLanes) {
    hn::StoreMaskBits(tag, hn::LoadU(tag, draws + i) > dropped, bits + i / 8);
  }
#endif
}

// The lanes that PackMask's bits keep, of the vector that starts at element i.
HWY_INLINE auto KeptLanes(const uint8_t* bits, uint64_t i) {
  if constexpr (kLanes >= 8) return hn::LoadMaskBits(kFloats, bits + i / 8);
  const uint8_t shifted[8] = {static_cast<uint8_t>(bits[i / 8] >> (i % 8))};
  return hn::LoadMaskBits(kFloats, shifted);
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
