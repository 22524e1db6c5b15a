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

inline constexpr int kMostTileRows = kAvx512 ? 8 : kTileRows;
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

// fp32 is written in whole vectors, so such rows of `to` are padded. Inlined into a loop, these
// short tiles would spend as long on hoisted addresses as on arithmetic.
template <typename Term, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const Factors& factors, const Tensor& to, int first_row,
                               int first_col, bool accumulate) {
  Factors part = factors.FromRow(first_row);
  part.b += first_col;
  Tile<Term, kRows, kVectors> tile;
  const int64_t stride = to.stride;
  // What is added to may lie in another core's cache.
  for (int row = 0; row < kRows && accumulate; ++row) {
    for (int col = 0; col < kVectors * kLanes; col += kMaxLanes) {
      __builtin_prefetch(to.Row<float>() + (first_row + row) * stride + first_col + col, 1);
    }
  }
  tile.Multiply(part);
  if (kTermsPerWord<Term> == 2 && to.dtype == DType::kBf16) {
    Term* terms = to.Row<Term>(first_row) + first_col;
    const int cols = std::min(to.cols - first_col, kVectors * kLanes);
    Repeat<kRows>([&](int row) DEEPPIPE_INLINED {
      WriteTwo(tile.sums[row][0], tile.sums[row][kVectors - 1], terms, cols);
      terms += stride;
    });
    return;
  }
  float* floats = to.Row<float>(first_row) + first_col;
  if (accumulate) {
    tile.ForEach([&](Vector& sum, int row, int col)
                     DEEPPIPE_INLINED { sum += Read(floats + row * stride + col); });
  }
  tile.ForEach([&](Vector& sum, int row, int col)
                   DEEPPIPE_INLINED { Write(sum, floats + row * stride + col); });
}

template <typename Term, int kVectors>
HWY_INLINE void MultiplyColumns(const Factors& factors, const Tensor& to, int col,
                                bool accumulate) {
  for (int row = 0; row < to.rows;) {
    const int rows = NextTileRows(to.rows - row, kMostTileRows);
    WithTileRows<kMostTileRows>(rows, [&](auto height) DEEPPIPE_INLINED {
      MultiplyTile<Term, height, kVectors>(factors, to, row, col, accumulate);
    });
    row += rows;
  }
}

template <typename Term>
HWY_NOINLINE void Multiply(const Factors& factors, const Tensor& to, bool accumulate = false) {
  int col = 0;
  for (; col + kLanes < to.cols; col += 2 * kLanes) {
    MultiplyColumns<Term, 2>(factors, to, col, accumulate);
  }
  if (col < to.cols) MultiplyColumns<Term, 1>(factors, to, col, accumulate);
}

// Replaces the vector at index i of `array` by terms, which fill its row from the start. So a row's
// vectors must go in order.
template <typename Term>
HWY_INLINE void KeepTerms(Vector values, float* array, int64_t i, int lane) {
  Write(values, reinterpret_cast<Term*>(array + i - lane) + lane);
}

// Fills a vector of queries in `words` with weight(i), for each key's index i in turn. A key's row
// has kStride queries.
template <typename Term, int64_t kStride, typename Weight>
HWY_INLINE void WriteKeyWords(float* words, int keys, int lane, const Weight& weight) {
  const int64_t end = keys * kStride;
  float* to = words + lane;
  int64_t i = lane;
  if constexpr (kTermsPerWord<Term> == 1) {
    for (; i < end; i += kStride, to += kStride) Write(weight(i), to);
  } else {
    for (; i + kStride < end; i += 2 * kStride, to += kStride) {
      const Vector first = weight(i);
      Write(RoundToWords(first, weight(i + kStride)), to);
    }
    if (i < end) Write(RoundToWords(weight(i), Zeros()), to);
  }
}

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
