// Packs the two matrices of a product into the 32-bit words that the innermost loop reads. A word
// holds one float, or two consecutive bf16 values if the processor can multiply bf16. If the number
// of values is odd, the last word is padded with 0.
#if defined(DEEPPIPE_CPU_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_WORDS_INL_H
#undef DEEPPIPE_CPU_WORDS_INL_H
#else
#define DEEPPIPE_CPU_WORDS_INL_H
#endif

#include <array>
#include <cstring>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

// The columns of a right factor that one tile spans.
inline constexpr int kPanelCols = (kAvx512 ? 4 : 2) * kLanes;

// The type in which a stored T is multiplied.
template <typename T>
using TermOf = std::conditional_t<kNativeBf16, T, float>;

template <typename Term>
inline constexpr int kTermsPerWord = 4 / static_cast<int>(sizeof(Term));
template <typename Term>
inline constexpr DType kTermType = kTermsPerWord<Term> == 2 ? DType::kBf16 : DType::kF32;

template <typename Term>
HWY_INLINE int WordsFor(int terms) {
  return (terms + kTermsPerWord<Term> - 1) / kTermsPerWord<Term>;
}

HWY_INLINE int64_t RowBytes(const Tensor& tensor) { return tensor.stride * SizeOf(tensor.dtype); }

HWY_INLINE Vector SplatWord(const std::byte* from) {
  float word = 0;
  std::memcpy(&word, from, sizeof(word));
  return Splat(word);
}

template <typename Term>
HWY_INLINE Vector MulAddWords(Vector a, Vector b, Vector sum) {
  return hn::MulAdd(a, b, sum);
}

// The same for a word that no other vector needs.
template <typename Term>
HWY_INLINE Vector MulAddWordAt(const std::byte* a, Vector b, Vector sum) {
  return hn::MulAdd(SplatWord(a), b, sum);
}

// Writes the first `count` lanes of two vectors in a row.
template <typename T>
HWY_INLINE void WriteTwo(Vector first, Vector second, T* to, int count = 2 * kLanes) {
  Write(first, to, std::min(count, kLanes));
  Write(second, to + kLanes, std::max(count - kLanes, 0));
}

// The words of two vectors of terms that bf16 holds exactly.
HWY_INLINE Vector JoinTerms(Vector first, Vector second) {
  const auto bits = hn::BitCast(hn::RebindToUnsigned<Floats>(), first);
  return hn::Or(hn::BitCast(kFloats, hn::ShiftRight<16>(bits)), second);
}

HWY_INLINE Vector RoundToWords(Vector first, Vector second) {
#if HWY_TARGET == HWY_AVX3_DL
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first.raw), "v"(second.raw));
  // Word i takes the halves i and i + 16.
  const auto order = hn::Iota(kInts, 0) * hn::Set(kInts, 0x10001) + hn::Set(kInts, 16 << 16);
  return Vector{_mm512_castsi512_ps(_mm512_permutexvar_epi16(order.raw, halves))};
#else
  return JoinTerms(Rounded<Bf16>(first), Rounded<Bf16>(second));
#endif
}

// Highway 1.0 has neither instruction, and its target does not enable their intrinsics.
#if HWY_TARGET == HWY_AVX3_DL
template <>
HWY_INLINE Vector MulAddWords<Bf16>(Vector a, Vector b, Vector sum) {
  __m512 raw = sum.raw;
  asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  return Vector{raw};
}

template <>
HWY_INLINE Vector MulAddWordAt<Bf16>(const std::byte* a, Vector b, Vector sum) {
  using Word = std::array<std::byte, sizeof(float)>;
  __m512 raw = sum.raw;
  asm("vdpbf16ps %1%{1to16%}, %2, %0"
      : "+v"(raw)
      : "m"(*reinterpret_cast<const Word*>(a)), "v"(b.raw));
  return Vector{raw};
}

template <>
HWY_INLINE void WriteTwo(Vector first, Vector second, Bf16* to, int count) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first.raw), "v"(second.raw));
  _mm512_mask_storeu_epi16(to, _bzhi_u32(~0U, count), halves);
}
#endif

// The words of one vector of columns, from the row at `from` and, with `paired`, the next.
template <typename T, typename Count>
HWY_INLINE Vector ReadWords(const T* from, int64_t stride, bool paired, Count count) {
  const Vector first = Read(from, count);
  if constexpr (kTermsPerWord<TermOf<T>> == 1) return first;
  return JoinTerms(first, paired ? Read(from + stride, count) : Zeros());
}

// Writes the words of two vectors of columns, from the row at `from` and the next.
template <typename T>
HWY_INLINE void PackTwoVectors(const T* from, int64_t stride, float* to) {
  Write(ReadWords(from, stride, true, Whole{}), to);
  Write(ReadWords(from + kLanes, stride, true, Whole{}), to + kLanes);
}

#if HWY_TARGET == HWY_AVX3_DL
template <>
HWY_INLINE void PackTwoVectors(const Bf16* from, int64_t stride, float* to) {
  // Word i of the first vector takes element i of the first row, and i + 32 of both.
  const __m512i lower = hn::Mul(hn::Iota(kInts, 0), hn::Set(kInts, 0x10001)).raw;
  const __m512i first = _mm512_loadu_si512(from);
  const __m512i second = _mm512_loadu_si512(from + stride);
  const auto words = [&](int offsets) DEEPPIPE_INLINED {
    const __m512i indices = _mm512_add_epi32(lower, _mm512_set1_epi32(offsets));
    return _mm512_permutex2var_epi16(first, indices, second);
  };
  _mm512_storeu_si512(to, words(32 << 16));
  _mm512_storeu_si512(to + kLanes, words(48 << 16 | 16));
}
#endif

// For terms that run down the columns: to[word * stride + col], padded to whole vectors. Each
// panel of columns starts `panel_stride` after the last.
template <typename T>
HWY_INLINE void PackColumns(const Tensor& from, float* to, int64_t stride,
                            int64_t panel_stride = kPanelCols) {
  constexpr int64_t kTerms = kTermsPerWord<TermOf<T>>;
  constexpr int64_t kRowsAhead = 8;
  const uint64_t cols = from.cols;
  const int64_t from_stride = from.stride;
  const T* source = from.Row<T>();
  for (int64_t left = from.rows; left > 0; left -= kTerms, source += kTerms * from_stride) {
    const auto place = [&](uint64_t col) {
      return to + col / kPanelCols * panel_stride + col % kPanelCols;
    };
    uint64_t col = 0;
    for (; left >= kTerms && col + 2 * kLanes <= cols; col += 2 * kLanes) {
      Repeat<kTerms>([&](int row) DEEPPIPE_INLINED {
        __builtin_prefetch(source + (kRowsAhead + row) * from_stride + col);
      });
      PackTwoVectors(source + col, from_stride, place(col));
    }
    ForEachVector(static_cast<int>(cols - col), [&](int64_t i, auto count) DEEPPIPE_INLINED {
      Write(ReadWords(source + col + i, from_stride, left >= kTerms, count), place(col + i));
    });
    to += stride;
  }
}

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX3_DL

HWY_INLINE void TransposeSquare(__m512 (&rows)[kLanes]) {
  // Each stage exchanges pieces between rows that are `distance` apart.
  const auto stage = [&](int distance, const auto& low, const auto& high) DEEPPIPE_INLINED {
    Repeat<kLanes>([&](int i) DEEPPIPE_INLINED {
      if ((i & distance) != 0) return;
      const __m512 first = rows[i];
      rows[i] = low(first, rows[i + distance]);
      rows[i + distance] = high(first, rows[i + distance]);
    });
  };
  const auto even_quads = [](__m512 a, __m512 b)
                              DEEPPIPE_INLINED { return _mm512_shuffle_f32x4(a, b, 0x88); };
  const auto odd_quads = [](__m512 a, __m512 b)
                             DEEPPIPE_INLINED { return _mm512_shuffle_f32x4(a, b, 0xDD); };
  const auto lower = [](__m512 a, __m512 b) DEEPPIPE_INLINED { return _mm512_unpacklo_ps(a, b); };
  const auto upper = [](__m512 a, __m512 b) DEEPPIPE_INLINED { return _mm512_unpackhi_ps(a, b); };
  stage(2, lower, upper);
  stage(1, lower, upper);
  stage(4, even_quads, odd_quads);
  stage(8, even_quads, odd_quads);
}

// The words of the first `terms` terms at `from`, which are at most a vector's.
template <typename T>
HWY_INLINE __m512 ReadRowWords(const T* from, int terms) {
  if constexpr (kTermsPerWord<TermOf<T>> == 1) return Read(from, terms).raw;
  return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(_bzhi_u32(~0U, terms), from));
}

// For terms that run along the rows: to[word * stride + row], padded to whole vectors with the last
// row. It may write up to kLanes - 1 words too many. kReadAhead is for many rows that come from
// memory, since the processor does not see a stream in so many at once.
template <typename T, bool kReadAhead = false>
HWY_INLINE void PackRows(const Tensor& from, float* to, int64_t stride) {
  constexpr int kTerms = kLanes * kTermsPerWord<TermOf<T>>;
  const Tensor source = from;
  for (int first = 0; first < source.rows; first += kLanes) {
    const int last = source.rows - first - 1;
    float* target = to + first;
    for (int col = 0; col < source.cols; col += kTerms, target += kLanes * stride) {
      const T* row = source.Row<T>(first) + col;
      __m512 square[kLanes];
      Repeat<kLanes>([&](int i) DEEPPIPE_INLINED {
        square[i] = ReadRowWords(row, std::min(kTerms, source.cols - col));
        if constexpr (kReadAhead) __builtin_prefetch(row + int64_t{kLanes} * source.stride);
        row += i < last ? source.stride : 0;
      });
      TransposeSquare(square);
      Repeat<kLanes>([&](int i)
                         DEEPPIPE_INLINED { _mm512_storeu_ps(target + i * stride, square[i]); });
    }
  }
}

#else

#if HWY_TARGET != HWY_SCALAR
// Four words each of rows[0], rows[4], rows[8] and so on, side by side.
template <typename Tag, typename T>
HWY_INLINE hn::Vec<Tag> ReadQuads(Tag tag, const T* const* rows, int64_t col) {
  if constexpr (hn::MaxLanes(Tag()) > 4) {
    const hn::Half<Tag> half;
    return hn::Combine(tag, ReadQuads(half, rows + hn::MaxLanes(half), col),
                       ReadQuads(half, rows, col));
  } else {
    return ReadAs(tag, rows[0] + col);
  }
}

// Interleaving works within groups of four lanes, so this transposes a 4 x 4 block in each group.
template <typename T>
HWY_INLINE void TransposeFourWords(const T* const* rows, int64_t col, float* to, int64_t stride) {
  const Vector row0 = ReadQuads(kFloats, rows, col);
  const Vector row1 = ReadQuads(kFloats, rows + 1, col);
  const Vector row2 = ReadQuads(kFloats, rows + 2, col);
  const Vector row3 = ReadQuads(kFloats, rows + 3, col);
  const Vector even_left = hn::InterleaveLower(kFloats, row0, row2);
  const Vector odd_left = hn::InterleaveLower(kFloats, row1, row3);
  const Vector even_right = hn::InterleaveUpper(kFloats, row0, row2);
  const Vector odd_right = hn::InterleaveUpper(kFloats, row1, row3);
  Write(hn::InterleaveLower(kFloats, even_left, odd_left), to);
  Write(hn::InterleaveUpper(kFloats, even_left, odd_left), to + stride);
  Write(hn::InterleaveLower(kFloats, even_right, odd_right), to + 2 * stride);
  Write(hn::InterleaveUpper(kFloats, even_right, odd_right), to + 3 * stride);
}
#endif

template <typename T, bool kReadAhead = false>
void PackRows(const Tensor& from, float* to, int64_t stride) {
  const int cols = from.cols;
  for (int first = 0; first < from.rows; first += kLanes, to += kLanes) {
    const T* rows[kLanes];
    Repeat<kLanes>(
        [&](int i) DEEPPIPE_INLINED { rows[i] = from.Row<T>(std::min(first + i, from.rows - 1)); });
    int col = 0;
#if HWY_TARGET != HWY_SCALAR
    for (; col + 4 <= cols; col += 4) {
      if (kReadAhead && col * sizeof(T) % 64 == 0) {
        Repeat<kLanes>([&](int i) DEEPPIPE_INLINED {
          __builtin_prefetch(rows[i] + int64_t{kLanes} * from.stride + col);
        });
      }
      TransposeFourWords(rows, col, to + col * stride, stride);
    }
#endif
    for (; col < cols; ++col) {
      T column[kLanes];
      Repeat<kLanes>([&](int i) DEEPPIPE_INLINED { column[i] = rows[i][col]; });
      Write(Read(column), to + col * stride);
    }
  }
}

#endif

// Whether a tensor's rows are words as they stand.
template <typename Term>
HWY_INLINE bool RowsAreWords(const Tensor& tensor) {
  return tensor.dtype == kTermType<Term> && tensor.cols % kTermsPerWord<Term> == 0;
}

// A copy at `to` whose rows are words, each padded to whole vectors.
template <typename T>
Tensor CopyAsWords(const Tensor& from, float* to) {
  using Term = TermOf<T>;
  const Tensor copy =
      Tensor::Dense(to, kTermType<Term>, from.rows, static_cast<int>(RoundUp(from.cols, kLanes)));
  for (int row = 0; row < from.rows; ++row) {
    ForEachVector(from.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      Write(Read(from.Row<T>(row) + i, count), copy.Row<Term>(row) + i);
    });
  }
  return copy.Cols(0, from.cols);
}

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
