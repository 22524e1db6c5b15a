// Our own GEMM, with the bias and ReLU applied while the sums are still in registers.
//
// A block of b is packed into panels that stay in the second level of cache. Strips of a's rows
// then pass over it, so that a is read and c is written in the order of memory.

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
    PackRows<T>(b.stored.Rows(col, std::min(kPanelCols, b.cols() - col)), panels, kPanelCols);
  }
}

template <typename T>
HWY_NOINLINE void PackTransposed(const Tensor& a, float* to) {
  PackColumns<T>(a, to, kPackedStride);
}

// Some rows of a product: where their sums go, and what happens to them on the way.
struct Strip {
  Factors factors;
  Tensor c;
  bool accumulate;
  const void* bias;  // Optional.
  bool relu;
  Tensor kept;  // Optional: the result is 0 unless this is positive.
  Lookahead& lookahead;
  int lookahead_step;
};

// Completes the columns from `first`, of which lanes(col) gives the count in each vector.
template <typename Term, int kRows, int kVectors, typename Lanes>
HWY_INLINE void MultiplyTile(const Factors& factors, const Strip& strip, int64_t first,
                             const Lanes& lanes) {
  const bool narrow = kTermsPerWord<Term> == 2 && strip.c.dtype == DType::kBf16;
  const int64_t stride = strip.c.stride;
  float* floats = strip.c.Row<float>() + first;
  Tile<Term, kRows, kVectors> tile;
  const auto prefetch = [&](const auto* from, int64_t from_stride) DEEPPIPE_INLINED {
    tile.ForEach([&](Vector& /*sum*/, int row, int col) DEEPPIPE_INLINED {
      if (col * sizeof(*from) % kLineBytes == 0) __builtin_prefetch(from + row * from_stride + col);
    });
  };
  if (narrow) {
    prefetch(strip.c.Row<Term>() + first, stride);
  } else {
    prefetch(floats, stride);
  }
  if (strip.kept) prefetch(strip.kept.Row<Term>() + first, strip.kept.stride);
  tile.Multiply(factors, strip.lookahead.Take(factors.depth, strip.lookahead_step));
  if (strip.accumulate) {
    tile.ForEach([&](Vector& sum, int row, int col)
                     DEEPPIPE_INLINED { sum += Read(floats + row * stride + col, lanes(col)); });
  } else if (strip.bias != nullptr) {
    const Term* bias = static_cast<const Term*>(strip.bias) + first;
    tile.ForEach([&](Vector& sum, int /*row*/, int col)
                     DEEPPIPE_INLINED { sum += Read(bias + col, lanes(col)); });
  }
  if (strip.relu) {
    tile.ForEach([&](Vector& sum, int /*row*/, int /*col*/)
                     DEEPPIPE_INLINED { sum = hn::IfThenZeroElse(sum < Zeros(), sum); });
  }
  if (strip.kept) {
    tile.ForEach([&](Vector& sum, int row, int col) DEEPPIPE_INLINED {
      const Vector kept = Read(strip.kept.Row<Term>(row) + first + col, lanes(col));
      sum = hn::IfThenElseZero(kept > Zeros(), sum);
    });
  }
  if (!narrow) {
    tile.ForEach([&](Vector& sum, int row, int col)
                     DEEPPIPE_INLINED { Write(sum, floats + row * stride + col, lanes(col)); });
    return;
  }
  Term* terms = strip.c.Row<Term>() + first;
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
HWY_NOINLINE void MultiplyEdge(Factors factors, const Strip& strip, int first) {
  for (; first < strip.c.cols; first += kPanelCols / 2, factors.b += kPanelCols / 2) {
    const int left = strip.c.cols - first;
    MultiplyTile<Term, kRows, kTileVectors / 2>(
        factors, strip, first, [left](int col) { return std::clamp(left - col, 0, kLanes); });
  }
}

template <typename Term, int kRows>
HWY_NOINLINE void MultiplyStrip(const Strip& strip) {
  Factors factors = strip.factors;
  factors.b_step = kPanelCols;
  int col = 0;
  for (; col + kPanelCols <= strip.c.cols; col += kPanelCols) {
    MultiplyTile<Term, kRows, kTileVectors>(factors, strip, col,
                                            [](int /*col*/) { return Whole{}; });
    factors.b += PanelSize(factors.depth);
  }
  if (col < strip.c.cols) MultiplyEdge<Term, kRows>(factors, strip, col);
}

template <typename Term>
void MultiplyStrips(const Product& block, const Factors& factors, Lookahead& lookahead) {
  // A thin layer has little arithmetic for each byte that the next one needs, and a turn's
  // arithmetic grows with the panel.
  const bool thin = std::min(block.a.cols(), block.c.cols) <= 64;
  Strip strip = {.accumulate = block.accumulate,
                 .bias = block.bias.data,
                 .relu = block.activation == Activation::kRelu && !block.kept,
                 .lookahead = lookahead,
                 .lookahead_step = thin ? kPanelCols : kPanelCols / 2};
  for (int row = 0; row < block.c.rows; row += strip.c.rows) {
    const int rows = NextTileRows(block.c.rows - row);
    strip.factors = factors.FromRow(row);
    strip.c = block.c.Rows(row, rows);
    strip.kept = block.kept.Rows(row, rows);
    WithTileRows(rows, [&](auto height) DEEPPIPE_INLINED { MultiplyStrip<Term, height>(strip); });
  }
}

template <typename T>
void MultiplyBlock(const Product& block, const PackingSpace& space, Lookahead& lookahead) {
  using Term = TermOf<T>;
  constexpr int64_t kWord = sizeof(float);
  PackPanels<T>(block.b, space.b);
  const Matrix& a = block.a;
  const auto multiply = [&](const Product& rows, const void* words, int64_t a_row, int64_t a_step) {
    MultiplyStrips<Term>(
        rows, {words, a_row, a_step, space.b, kPanelCols, WordsFor<Term>(a.cols())}, lookahead);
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
      PackTransposed<T>(part.a.stored, space.a);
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
