// Attention's small matrix products, and the copies that bring their factors into shape.
#if defined(DEEPPIPE_CPU_ATTENTION_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_ATTENTION_PRODUCTS_INL_H
#undef DEEPPIPE_CPU_ATTENTION_PRODUCTS_INL_H
#else
#define DEEPPIPE_CPU_ATTENTION_PRODUCTS_INL_H
#endif

#include "runtime/cpu/blocks-inl.h"
#include "runtime/cpu/gemm/tile-inl.h"
#include "runtime/cpu/gemm/words-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

inline constexpr int64_t kWord = sizeof(float);

HWY_INLINE Tensor Padded(const Tensor& shape, float* memory) {
  const auto padded = static_cast<int>(RoundUp(shape.cols, kLanes));
  return Tensor::Dense(memory, DType::kF32, shape.rows, padded).Cols(0, shape.cols);
}

HWY_INLINE bool IsWholeFloats(const Tensor& tensor) {
  return tensor.dtype == DType::kF32 && tensor.cols % kLanes == 0;
}

// Where a product may write `tensor`: itself if it can, and otherwise `staged`.
HWY_INLINE Tensor Writable(const Tensor& tensor, float* staged, bool accumulates = false) {
  const bool rounds = kNativeBf16 && tensor.dtype == DType::kBf16 && !accumulates;
  return rounds || IsWholeFloats(tensor) ? tensor : Padded(tensor, staged);
}

HWY_INLINE void WriteBack(const Tensor& written, const Tensor& tensor) {
  if (written.data != tensor.data) CopyBlock(written, tensor);
}

// `tensor` as a left factor, whose terms run along its rows.
template <typename T>
HWY_INLINE Tensor RowWords(const Tensor& tensor, float* staged) {
  return RowsAreWords<TermOf<T>>(tensor) ? tensor : CopyAsWords<T>(tensor, staged);
}

// A dense copy of `tensor` as a right factor, whose terms run down its columns.
template <typename T>
HWY_INLINE Tensor PackedColumns(const Tensor& tensor, float* staged) {
  const Tensor words = Padded(tensor, staged);
  PackColumns<T>(tensor, staged, words.stride);
  return words;
}

// The same without a copy, if `tensor` will do as it is.
template <typename T>
HWY_INLINE Tensor ColumnWords(const Tensor& tensor, float* staged) {
  return IsWholeFloats(tensor) ? tensor : PackedColumns<T>(tensor, staged);
}

// The same product for neighbouring heads. Each head's factors and result lie this far after those
// of the one before: in bytes, in words and in elements.
struct HeadSteps {
  int64_t a = 0;
  int64_t b = 0;
  int64_t to = 0;
};

// Under a causal mask, row i of the left factor is 0 outside the terms [i + first, i + end).
struct Band {
  int first = -(1 << 30);
  int end = 1 << 30;
};

struct HeadProducts {
  Factors factors;
  Tensor to;  // The first head's. fp32 is written in whole vectors, so such rows are padded.
  bool accumulate = false;
  HeadSteps steps;
  Band band;
};

template <typename Term, int kRows, int kVectors>
HWY_INLINE void WriteTile(Tile<Term, kRows, kVectors>& tile, const HeadProducts& products,
                          int64_t first, int cols) {
  const int64_t stride = products.to.stride;
  if (kTermsPerWord<Term> == 2 && products.to.dtype == DType::kBf16) {
    Term* terms = products.to.Row<Term>() + first;
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
      WriteTwo(tile.sums[row][0], tile.sums[row][kVectors - 1], terms, cols);
      terms += stride;
    });
    return;
  }
  float* floats = products.to.Row<float>() + first;
  if (products.accumulate) {
    tile.ForEach([&](Vector& sum, int row, int col)
                     DEEPPIPE_INLINED { sum += Read(floats + row * stride + col); });
  }
  tile.ForEach([&](Vector& sum, int row, int col)
                   DEEPPIPE_INLINED { Write(sum, floats + row * stride + col); });
}

// Inlined into a loop, these short tiles would spend as long on hoisted addresses as on arithmetic.
template <typename Term, int kHeads, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const HeadProducts& products, int first_row, int first_col) {
  const Factors& factors = products.factors;
  const HeadSteps& steps = products.steps;
  const int64_t stride = products.to.stride;
  const int64_t first = first_row * stride + first_col;
  // What is added to may lie in another core's cache.
  for (int row = 0; row < kRows && kHeads == 1 && products.accumulate; ++row) {
    for (int col = 0; col < kVectors * kLanes; col += kMaxLanes) {
      __builtin_prefetch(products.to.Row<float>() + first + row * stride + col, 1);
    }
  }
  const int begin = std::max(0, first_row + products.band.first) / kTermsPerWord<Term>;
  const int end =
      std::min(factors.depth, WordsFor<Term>(first_row + kRows - 1 + products.band.end));
  const auto* a =
      static_cast<const std::byte*>(factors.FromRow(first_row).a) + begin * factors.a_step;
  const float* b = factors.b + begin * factors.b_step + first_col;
  Tile<Term, kRows, kVectors> tiles[kHeads];
  Repeat<kHeads>([&](int head) DEEPPIPE_INLINED { tiles[head].Clear(); });
  for (int left = end - begin; left > 0; --left, a += factors.a_step, b += factors.b_step) {
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
      tiles[head].Step(a + head * steps.a, factors.a_row, b + head * steps.b);
    });
  }
  const int cols = std::min(products.to.cols - first_col, kVectors * kLanes);
  Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
    WriteTile(tiles[head], products, first + head * steps.to, cols);
  });
}

template <typename Term, int kHeads, int kVectors>
HWY_INLINE void MultiplyColumns(const HeadProducts& products, int col) {
  constexpr int kMostRows = !kAvx512 ? kTileRows : kHeads * kVectors == 4 ? 7 : 8;
  for (int row = 0; row < products.to.rows;) {
    const int rows = NextTileRows(products.to.rows - row, kMostRows);
    WithTileRows<kMostRows>(rows, [&](auto height) DEEPPIPE_INLINED {
      MultiplyTile<Term, kHeads, height, kVectors>(products, row, col);
    });
    row += rows;
  }
}

// Only AVX-512 has the registers for the tiles of two heads at once.
template <typename Term, int kHeads = 1>
HWY_NOINLINE void Multiply(const HeadProducts& products) {
  if constexpr (kHeads > 1 && !kAvx512) {
    HeadProducts one = products;
    for (int head = 0; head < kHeads; ++head) {
      Multiply<Term>(one);
      one.factors.a = static_cast<const std::byte*>(one.factors.a) + one.steps.a;
      one.factors.b += one.steps.b;
      one.to = one.to.Cols(static_cast<int>(one.steps.to), one.to.cols);
    }
  } else {
    int col = 0;
    for (; col + kLanes < products.to.cols; col += 2 * kLanes) {
      MultiplyColumns<Term, kHeads, 2>(products, col);
    }
    if (col < products.to.cols) MultiplyColumns<Term, kHeads, 1>(products, col);
  }
}

// Replaces the vector at index i of `array` by terms, which fill its row from the start. So a row's
// vectors must go in order.
template <typename Term>
HWY_INLINE void KeepTerms(Vector values, float* array, int64_t i, int lane) {
  Write(values, reinterpret_cast<Term*>(array + i - lane) + lane);
}

// Fills a vector of queries in `words` with weight(i, head), for each key's index i in turn. A
// key's row has kStride queries, which the heads share equally.
template <typename Term, int64_t kStride, int kHeads = 1, typename Weight>
HWY_INLINE void WriteKeyWords(float* words, int keys, int lane, const Weight& weight) {
  const int64_t end = keys * kStride;
  float* to = words + lane;
  int64_t i = lane;
  const auto write = [&](const auto& word) DEEPPIPE_INLINED {
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
      const int64_t own = head * kStride / kHeads;
      Write(word(i + own, head), to + own);
    });
  };
  if constexpr (kTermsPerWord<Term> == 1) {
    for (; i < end; i += kStride, to += kStride) write(weight);
  } else {
    for (; i + kStride < end; i += 2 * kStride, to += kStride) {
      write([&](int64_t at, int head) DEEPPIPE_INLINED {
        const Vector first = weight(at, head);
        return RoundToWords(first, weight(at + kStride, head));
      });
    }
    if (i == end + lane) return;
    write([&](int64_t at, int head)
              DEEPPIPE_INLINED { return RoundToWords(weight(at, head), Zeros()); });
  }
}

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
