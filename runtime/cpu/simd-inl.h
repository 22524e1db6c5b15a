// Vectors of floats, read from and written to either precision. Like every -inl.h file, it is
// compiled once for each instruction set.
#if defined(DEEPPIPE_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_SIMD_INL_H
#undef DEEPPIPE_CPU_SIMD_INL_H
#else
#define DEEPPIPE_CPU_SIMD_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "runtime/bf16.h"
#include "runtime/cpu/targets.h"
#include "runtime/tensor.h"

// Highway reads the list in targets.h.
#include <hwy/highway.h>

// Follows a lambda's parameters: it gives the lambda this instruction set, and inlines it.
#define DEEPPIPE_INLINED HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr hn::RebindToSigned<Floats> kInts;
inline constexpr hn::Rebind<uint16_t, Floats> kHalves;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));
inline constexpr bool kAvx512 = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX3_DL;
inline constexpr bool kNativeBf16 = HWY_TARGET == HWY_AVX3_DL;
inline constexpr float kLog2E = 1.44269504F;

// A count of lanes is an int at the end of a row, and otherwise this type, which costs no check.
using Whole = std::integral_constant<int, kLanes>;

HWY_INLINE Vector Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector Zeros() { return hn::Zero(kFloats); }
HWY_INLINE float Total(Vector v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }

template <typename Tag>
HWY_INLINE hn::Vec<Tag> ReadAs(Tag tag, const float* from) {
  return hn::LoadU(tag, from);
}

template <typename Tag, typename Halves>
HWY_INLINE hn::Vec<Tag> Widen(Tag tag, Halves halves) {
  return hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToSigned<Tag>(), halves)));
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> ReadAs(Tag tag, const Bf16* from) {
  return Widen(tag, hn::LoadU(hn::Rebind<uint16_t, Tag>(), &from->bits));
}

template <typename T>
HWY_INLINE Vector Read(const T* from, Whole /*count*/ = {}) {
  return ReadAs(kFloats, from);
}

// Rounds as ToBf16 does. Highway's own conversion truncates.
HWY_INLINE auto Narrow(Vector v) {
#if HWY_TARGET == HWY_AVX3_DL
  __m256i halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(v.raw));
  return hn::Vec<hn::Rebind<uint16_t, Floats>>{halves};
#else
  const hn::RebindToUnsigned<Floats> words;
  const auto bits = hn::BitCast(words, v);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(v)), hn::Or(bits, hn::Set(words, 0x400000)),
                     bits + odd + hn::Set(words, 0x7FFF));
  return hn::DemoteTo(kHalves, hn::BitCast(kInts, hn::ShiftRight<16>(rounded)));
#endif
}

// What a T keeps of each lane.
template <typename T>
HWY_INLINE Vector Rounded(Vector v) {
  return std::is_same_v<T, Bf16> ? Widen(kFloats, Narrow(v)) : v;
}

HWY_INLINE void Write(Vector v, float* to, Whole /*count*/ = {}) { hn::StoreU(v, kFloats, to); }
HWY_INLINE void Write(Vector v, Bf16* to, Whole /*count*/ = {}) {
  hn::StoreU(Narrow(v), kHalves, &to->bits);
}

// Reads and writes of the first `count` lanes. The other lanes are read as 0.
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX3_DL
HWY_INLINE Vector Read(const float* from, int count) {
  return hn::MaskedLoad(hn::FirstN(kFloats, count), kFloats, from);
}
HWY_INLINE Vector Read(const Bf16* from, int count) {
  return Widen(kFloats, hn::MaskedLoad(hn::FirstN(kHalves, count), kHalves, &from->bits));
}
HWY_INLINE void Write(Vector v, float* to, int count) {
  hn::BlendedStore(v, hn::FirstN(kFloats, count), kFloats, to);
}
HWY_INLINE void Write(Vector v, Bf16* to, int count) {
  hn::BlendedStore(Narrow(v), hn::FirstN(kHalves, count), kHalves, &to->bits);
}
#else
template <typename T>
HWY_NOINLINE Vector Read(const T* from, int count) {
  T lanes[kLanes] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return Read(lanes);
}
template <typename T>
HWY_NOINLINE void Write(Vector v, T* to, int count) {
  T lanes[kLanes];
  Write(v, lanes);
  std::memcpy(to, lanes, count * sizeof(T));
}
#endif

// The first `count` lanes of `v`, and then those of `rest`.
HWY_INLINE Vector FirstOf(Vector v, Whole /*count*/, Vector /*rest*/) { return v; }
HWY_INLINE Vector FirstOf(Vector v, int count, Vector rest) {
  return hn::IfThenElse(hn::FirstN(kFloats, count), v, rest);
}

// Calls body(index, count) for each vector of a row of `size` elements.
template <typename Body>
HWY_INLINE void ForEachVector(int size, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) body(index, Whole{});
  if (HWY_UNLIKELY(index < size)) body(index, static_cast<int>(size - index));
}

// Calls body(index) for each index below kCount, unrolled.
template <int kCount, typename Body>
HWY_INLINE void Repeat(const Body& body) {
#pragma GCC unroll 16
  for (int index = 0; index < kCount; ++index) body(index);
}

// Lane i of the result is Total(vectors[i]), with its very bits. The lanes from kCount on hold
// other totals.
template <int kCount>
HWY_INLINE Vector Totals(const Vector* vectors) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX3_DL
  if constexpr (kCount == 8) {
    // Each step halves the lanes of two vectors' sums, and packs them into one vector.
    const auto halves = [&](int i) DEEPPIPE_INLINED {
      const __m512 a = vectors[i].raw;
      const __m512 b = vectors[i + 1].raw;
      return _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xEE);
    };
    const auto quarters = [&](int i) DEEPPIPE_INLINED {
      const __m512 a = halves(i);
      const __m512 b = halves(i + 2);
      return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
    };
    const __m512 low = quarters(0);
    const __m512 high = quarters(4);
    const __m512 pairs = _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xEE);
    const __m512i even = _mm512_setr_epi32(0, 4, 8, 12, 2, 6, 10, 14, 0, 0, 0, 0, 0, 0, 0, 0);
    return Vector{_mm512_permutexvar_ps(even, pairs + _mm512_movehdup_ps(pairs))};
  }
#endif
  Vector totals = hn::SumOfLanes(kFloats, vectors[0]);
  Repeat<kCount - 1>([&](int i) DEEPPIPE_INLINED {
    totals = FirstOf(totals, i + 1, hn::SumOfLanes(kFloats, vectors[i + 1]));
  });
  return totals;
}

// 2^x for x < 128, within 3e-7 of itself. It is 0 below the normal range, and a NaN stays a NaN.
HWY_INLINE Vector Exp2(Vector x) {
  // Within 1e-7 of 2^fraction, from -1/2 to 1/2.
  const auto series = [](Vector fraction) DEEPPIPE_INLINED {
    Vector sum = hn::MulAdd(Splat(1.32647273e-3F), fraction, Splat(9.67151299e-3F));
    sum = hn::MulAdd(sum, fraction, Splat(5.55073358e-2F));
    sum = hn::MulAdd(sum, fraction, Splat(0.240222424F));
    sum = hn::MulAdd(sum, fraction, Splat(0.693147004F));
    return hn::MulAdd(sum, fraction, Splat(1));
  };
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX3_DL
  // The fraction of an infinity is 0. Without a mask, GCC 12 warns of its own header.
  const Vector fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)};
  return Vector{_mm512_maskz_scalef_ps(0xFFFF, series(fraction).raw, (x - fraction).raw)};
#else
  // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
  const Vector rounder = Splat(0x1.8p23F + 127);
  const Vector shifted = x + rounder;
  const Vector power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
  return hn::IfThenZeroElse(x < Splat(-126), series(x - (shifted - rounder)) * power);
#endif
}

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
