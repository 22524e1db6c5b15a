// Our own GEMM, with the bias and ReLU applied while the sums are still in registers.
//
// A block of b is packed into panels that stay in the second level of cache. Strips of a's rows
// then pass over it, so that a is read and c is written in the order of memory.

#include <utility>

#include "runtime/arena.h"
#include "runtime/cpu/gemm/product.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/gemm/multiply.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/gemm/tile-inl.h"
#include "runtime/cpu/gemm/words-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// In words. Sums can be continued in an fp32 c, so only a bf16 c needs the longer depth.
constexpr int kBlockWords = 68 << 10;
constexpr int kBlockDepth = 256;
constexpr int kLongestDepth = 1024;
// Of a, where it is packed. An odd number of cache lines spreads the words over all sets.
constexpr int kBlockRows = 96;
constexpr int kPackedStride = kBlockRows + kMaxLanes;
// A transposed a with rows further apart than this would crowd into a few cache sets.
constexpr int kLongestDirectStride = 192;
constexpr int kLineBytes = 64;

// Each panel is [words, kPanelCols]. What pads the last one reaches no result. One more word keeps
// the panels from sharing cache sets.
constexpr int PanelSize(int words) { return (words + 1) * kPanelCols; }

// Later panels overwrite what PackRows writes too much, so they go in order.
template <typename T>
HWY_NOINLINE void PackPanels(const Matrix& b, float* panels) {
  const int64_t size = PanelSize(WordsFor<TermOf<T>>(b.rows()));
  if (!b.transposed) return PackColumns<T>(b.stored, panels, kPanelCols, size);
  for (int col = 0; col < b.cols(); col += kPanelCols, panels += size) {
    PackRows<T, /*kReadAhead=*/true>(b.stored.Rows(col, std::min(kPanelCols, b.cols() - col)),
                                     panels, kPanelCols);
  }
}

template <typename T>
HWY_NOINLINE void PackTransposed(const Tensor& a, float* to) {
  PackColumns<T>(a, to, kPackedStride);
}

// Packing a thin factor takes a tenth as long as its product, and all of that is waiting for the
// cache. So a tile packs some columns on the side, a word in each turn.
template <typename T, int kPackedCols>
struct SidePacking {
  static constexpr int kCols = kPackedCols;

  HWY_INLINE void Turn() {
    Repeat<kCols / (2 * kLanes)>([&](int64_t i) DEEPPIPE_INLINED {
      PackTwoVectors(from + i * 2 * kLanes, from_stride, to + i * 2 * kLanes);
    });
    from += kTermsPerWord<TermOf<T>> * from_stride;
    to += to_stride;
  }

  const T* from = nullptr;
  int64_t from_stride = 0;
  float* to = nullptr;
  int64_t to_stride = 0;
  int words = 0;  // Those that have all their terms.
  // If this is set, each tile of a strip packs its own panel. Otherwise only the first one packs.
  int64_t panel_size = 0;
};

// Starts to pack `from` as PackColumns does. An odd last row is packed at once.
template <typename T, int kCols>
SidePacking<T, kCols> PackOnTheSide(const Tensor& from, float* to, int64_t stride,
                                    int64_t panel_size = 0) {
  const int words = from.rows / kTermsPerWord<TermOf<T>>;
  const int terms = words * kTermsPerWord<TermOf<T>>;
  PackColumns<T>(from.Rows(terms, from.rows - terms), to + words * stride, stride, panel_size);
  return {from.Row<T>(), from.stride, to, stride, words, panel_size};
}

using NoPacking = SidePacking<float, 0>;

// A product's sums: where they go, and what happens to them on the way.
struct Sums {
  Factors factors;
  Tensor c;
  bool accumulate;
  const void* bias;  // Optional.
  bool relu;
  Tensor kept;  // Optional: the result is 0 unless this is positive.
  Lookahead& lookahead;
  int lookahead_step;
};

// Completes a tile of c. lanes(col) gives the count of columns in each of its vectors.
template <typename Term, int kRows, int kVectors, typename Lanes, typename Packing = NoPacking>
HWY_INLINE void MultiplyTile(Factors factors, const Sums& sums, int64_t first_row, int64_t first,
                             const Lanes& lanes, Packing packing = {}) {
  const bool narrow = kTermsPerWord<Term> == 2 && sums.c.dtype == DType::kBf16;
  const int64_t stride = sums.c.stride;
  float* floats = sums.c.Row<float>(first_row) + first;
  Term* terms = sums.c.Row<Term>(first_row) + first;
  Tile<Term, kRows, kVectors> tile;
  const auto prefetch = [&](const auto* from, int64_t from_stride) DEEPPIPE_INLINED {
    tile.ForEach([&](Vector& /*sum*/, int row, int col) DEEPPIPE_INLINED {
      if (col * sizeof(*from) % kLineBytes == 0) __builtin_prefetch(from + row * from_stride + col);
    });
  };
  if (narrow) {
    prefetch(terms, stride);
  } else {
    prefetch(floats, stride);
  }
  if (sums.kept) prefetch(sums.kept.Row<Term>(first_row) + first, sums.kept.stride);
  tile.Clear();
  if constexpr (Packing::kCols > 0) {
    tile.Add(factors, packing.words, [&]() DEEPPIPE_INLINED { packing.Turn(); });
  }
  // The walk goes into the second level of cache.
  Walk walk = sums.lookahead.Take(factors.depth, sums.lookahead_step);
  tile.Add(factors, factors.depth, [&]() DEEPPIPE_INLINED {
    __builtin_prefetch(reinterpret_cast<const void*>(walk.address), 0, 2);
    walk.address += walk.step;
  });
  if (sums.accumulate) {
    tile.ForEach([&](Vector& sum, int row, int col)
                     DEEPPIPE_INLINED { sum += Read(floats + row * stride + col, lanes(col)); });
  } else if (sums.bias != nullptr) {
    const Term* bias = static_cast<const Term*>(sums.bias) + first;
    tile.ForEach([&](Vector& sum, int /*row*/, int col)
                     DEEPPIPE_INLINED { sum += Read(bias + col, lanes(col)); });
  }
  if (sums.relu) {
    tile.ForEach([&](Vector& sum, int /*row*/, int /*col*/)
                     DEEPPIPE_INLINED { sum = hn::IfThenZeroElse(sum < Zeros(), sum); });
  }
  if (sums.kept) {
    tile.ForEach([&](Vector& sum, int row, int col) DEEPPIPE_INLINED {
      const Vector kept = Read(sums.kept.Row<Term>(first_row + row) + first + col, lanes(col));
      sum = hn::IfThenElseZero(kept > Zeros(), sum);
    });
  }
  if (!narrow) {
    tile.ForEach([&](Vector& sum, int row, int col)
                     DEEPPIPE_INLINED { Write(sum, floats + row * stride + col, lanes(col)); });
    return;
  }
  tile.ForEach([&](Vector& sum, int row, int col) DEEPPIPE_INLINED {
    Term* to = terms + row * stride + col;
    if constexpr (kTermsPerWord<Term> == 2) {
      if (col % (2 * kLanes) != 0) return;
      WriteTwo(sum, tile.sums[row][col / kLanes + 1], to, lanes(col) + lanes(col + kLanes));
    }
  });
}

// The columns after the last whole panel, half a panel at a time.
template <typename Term, int kRows>
HWY_NOINLINE void MultiplyEdge(const Sums& sums, int row) {
  const int panels = sums.c.cols / kPanelCols;
  Factors factors = sums.factors.FromRow(row);
  factors.b += int64_t{panels} * PanelSize(factors.depth);
  for (int col = panels * kPanelCols; col < sums.c.cols; col += kPanelCols / 2) {
    const int left = sums.c.cols - col;
    MultiplyTile<Term, kRows, kTileVectors / 2>(
        factors, sums, row, col, [left](int lane) { return std::clamp(left - lane, 0, kLanes); });
    factors.b += kPanelCols / 2;
  }
}

// The strip of kRows rows from `row`.
template <typename Term, int kRows, typename Packing = NoPacking>
HWY_NOINLINE void MultiplyStrip(const Sums& sums, int row, Packing packing = {}) {
  Factors factors = sums.factors.FromRow(row);
  factors.b_step = kPanelCols;
  int col = 0;
  for (; col + kPanelCols <= sums.c.cols; col += kPanelCols) {
    MultiplyTile<Term, kRows, kTileVectors>(
        factors, sums, row, col, [](int /*col*/) { return Whole{}; }, packing);
    factors.b += PanelSize(factors.depth);
    if constexpr (Packing::kCols > 0) {
      packing.from += kPanelCols;
      packing.to += packing.panel_size;
      if (packing.panel_size == 0) packing.words = 0;
    }
  }
  if (col < sums.c.cols) MultiplyEdge<Term, kRows>(sums, row);
}

// Where the strips are to pack the factors, if those are not packed yet.
struct Unpacked {
  float* a = nullptr;  // Its first kSideCols rows are packed already.
  float* b = nullptr;
};
constexpr int kSideCols = 2 * kLanes;

template <typename T>
void MultiplyStrips(const Product& block, const Factors& factors, Unpacked unpacked,
                    Lookahead& lookahead) {
  using Term = TermOf<T>;
  // A thin layer has little arithmetic for each byte that the next one needs, and a turn's
  // arithmetic grows with the panel.
  const bool thin = std::min(block.a.cols(), block.c.cols) <= 64;
  const Sums sums = {.factors = factors,
                     .c = block.c,
                     .accumulate = block.accumulate,
                     .bias = block.bias.data,
                     .relu = block.activation == Activation::kRelu && !block.kept,
                     .kept = block.kept,
                     .lookahead = lookahead,
                     .lookahead_step = thin ? kPanelCols : kPanelCols / 2};
  int row = 0;
  if (unpacked.b != nullptr) {
    MultiplyStrip<Term, kTileRows>(
        sums, row,
        PackOnTheSide<T, kPanelCols>(block.b.stored, unpacked.b, kPanelCols,
                                     PanelSize(factors.depth)));
    row += kTileRows;
  }
  for (int first = kSideCols; unpacked.a != nullptr && first + kSideCols <= block.c.rows;
       first += kSideCols, row += kTileRows) {
    MultiplyStrip<Term, kTileRows>(
        sums, row,
        PackOnTheSide<T, kSideCols>(block.a.stored.Cols(first, kSideCols), unpacked.a + first,
                                    kPackedStride));
  }
  while (row < block.c.rows) {
    const int rows = NextTileRows(block.c.rows - row);
    WithTileRows(rows,
                 [&](auto height) DEEPPIPE_INLINED { MultiplyStrip<Term, height>(sums, row); });
    row += rows;
  }
}

template <typename T>
void MultiplyBlock(const Product& block, const PackingSpace& space, Lookahead& lookahead) {
  using Term = TermOf<T>;
  constexpr int64_t kWord = sizeof(float);
  const Matrix& a = block.a;
  // A wide factor comes from further away, and is better read in the order of memory.
  const auto on_the_side = [&](const Tensor& factor) {
    return kLanes >= kTileRows && factor.stride <= kLongestDirectStride &&
           block.c.cols % kPanelCols == 0 && block.c.rows >= kTileRows;
  };
  Unpacked unpacked;
  if (!block.b.transposed && on_the_side(block.b.stored)) {
    unpacked.b = space.b;
  } else {
    PackPanels<T>(block.b, space.b);
  }
  const auto multiply = [&](const Product& rows, const void* words, int64_t a_row, int64_t a_step) {
    MultiplyStrips<T>(rows, {words, a_row, a_step, space.b, kPanelCols, WordsFor<Term>(a.cols())},
                      std::exchange(unpacked, {}), lookahead);
  };
  if (!a.transposed && RowsAreWords<Term>(a.stored)) {
    return multiply(block, a.stored.data, RowBytes(a.stored), kWord);
  }
  if (a.stored.dtype == DType::kF32 && a.stored.stride <= kLongestDirectStride) {
    return multiply(block, a.stored.data, kWord, RowBytes(a.stored));
  }
  for (int row = 0; row < block.c.rows; row += kBlockRows) {
    const Product part = block.Rows(row, std::min(kBlockRows, block.c.rows - row));
    if (a.transposed) {
      const Tensor& stored = part.a.stored;
      if (on_the_side(stored) && stored.cols % kSideCols == 0) unpacked.a = space.a;
      PackTransposed<T>(stored.Cols(0, unpacked.a != nullptr ? kSideCols : stored.cols), space.a);
      multiply(part, space.a, kWord, kPackedStride * kWord);
    } else {
      multiply(part, space.a, RowBytes(CopyAsWords<T>(part.a.stored, space.a)), kWord);
    }
  }
}

// The terms [first, first + depth) of each sum: the first such part adds the bias, the others add
// to c, and the last applies the activation.
Product Terms(Product product, int first, int depth) {
  if (first > 0) product.accumulate = true;
  if (first + depth < product.a.cols()) {
    product.activation = Activation::kNone;
    product.kept = {};
  }
  product.a = product.a.Cols(first, depth);
  product.b = product.b.Rows(first, depth);
  return product;
}

template <typename T>
void MultiplyBlocksAs(const Product& product, const PackingSpace& space, Lookahead& lookahead) {
  using Term = TermOf<T>;
  const int terms = product.a.cols();
  const int depth = product.c.dtype == DType::kF32 ? kBlockDepth * kTermsPerWord<Term> : terms;
  // The blocks are equally wide, since a narrow last one would not repay reading all of a again.
  const int64_t panels = CeilDiv(product.c.cols, kPanelCols);
  const int64_t blocks =
      CeilDiv(panels, kBlockWords / PanelSize(WordsFor<Term>(std::min(depth, terms))));
  const int cols = static_cast<int>(CeilDiv(panels, blocks)) * kPanelCols;
  for (int col = 0; col < product.c.cols; col += cols) {
    const Product part = product.Cols(col, std::min(cols, product.c.cols - col));
    for (int k = 0; k < terms; k += depth) {
      MultiplyBlock<T>(Terms(part, k, std::min(depth, terms - k)), space, lookahead);
    }
  }
}

void MultiplyBlocks(const Product& product, const PackingSpace& space, Lookahead& lookahead) {
  const bool bf16 = product.a.stored.dtype == DType::kBf16;
  (bf16 ? MultiplyBlocksAs<Bf16> : MultiplyBlocksAs<float>)(product, space, lookahead);
}

bool CanFuse(const Product& product) {
  if (product.activation == Activation::kGelu) return false;
  if (product.a.stored.dtype == DType::kF32 || product.IsPlain()) return true;
  return kNativeBf16 && WordsFor<Bf16>(product.a.cols()) <= kLongestDepth;
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(MultiplyBlocks);
HWY_EXPORT(CanFuse);

}  // namespace

PackingSpace::PackingSpace(Arena& arena)
    : a(arena.Take<float>(int64_t{HWY_NAMESPACE::kLongestDepth} * HWY_NAMESPACE::kPackedStride)),
      b(arena.Take<float>(HWY_NAMESPACE::kBlockWords + 4 * kMaxLanes * kMaxLanes)) {}

bool IsFusable(const Product& product) { return HWY_DYNAMIC_DISPATCH(CanFuse)(product); }

void Multiply(const Product& product, const PackingSpace& space, Lookahead& lookahead) {
  HWY_DYNAMIC_DISPATCH(MultiplyBlocks)(product, space, lookahead);
}

}  // namespace deeppipe::cpu
#endif
