// The softmax of rows of logits: its smoothed cross-entropy and gradient, and its likeliest tokens.

#include <algorithm>
#include <cmath>

#include "runtime/arena.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"
#include "runtime/logit_sums.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/cross_entropy.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// A sum over a large vocabulary moves to double precision after this many terms.
constexpr int kTermsPerSum = 1024;

HWY_INLINE Vector LargestByLane(const float* logits, int size) {
  Vector largest = Splat(-INFINITY);
  ForEachVector(size, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    largest = hn::Max(largest, FirstOf(Read(logits + i, count), count, Splat(-INFINITY)));
  });
  return largest;
}

HWY_INLINE float Largest(Vector lanes) { return hn::GetLane(hn::MaxOfLanes(kFloats, lanes)); }

// Over a row, with its largest logit taken from each.
struct RowSums {
  double logits = 0;
  double exponentials = 0;
};

template <typename T>
RowSums ExponentiateRow(const float* logits, int size, float largest, T* exponentials) {
  RowSums sums;
  for (int first = 0; first < size; first += kTermsPerSum) {
    Vector logit_sum = Zeros();
    Vector exponential_sum = Zeros();
    ForEachVector(std::min(kTermsPerSum, size - first),
                  [&](int64_t i, auto count) DEEPPIPE_INLINED {
                    const Vector shifted = Read(logits + first + i, count) - Splat(largest);
                    const Vector exponential = Exp2(shifted * Splat(kLog2E));
                    Write(exponential, exponentials + first + i, count);
                    logit_sum += FirstOf(shifted, count, Zeros());
                    exponential_sum += FirstOf(exponential, count, Zeros());
                  });
    sums.logits += Total(logit_sum);
    sums.exponentials += Total(exponential_sum);
  }
  return sums;
}

void ExponentiateRows(const ExponentiateArgs& args, const Share& share) {
  const int size = args.logits.cols;
  auto* unwanted = Arena(share.scratch).Take<float>(size);
  const Tensor& out = args.exponentials;
  for (int row = share.first; row < share.last; ++row) {
    if (args.targets[row] == kNoToken) continue;
    const auto* logits = args.logits.Row<float>(row);
    const int target = args.targets[row] - args.first_token;
    const float target_logit = target >= 0 && target < size ? logits[target] : 0;
    const float largest = Largest(LargestByLane(logits, size));
    const RowSums own =
        out.dtype == DType::kBf16
            ? ExponentiateRow(logits, size, largest, out.Row<Bf16>(row))
            : ExponentiateRow(logits, size, largest, out ? out.Row<float>(row) : unwanted);
    if (out) *args.shifts.Row<float>(row) = largest;
    if (!args.sums) continue;
    TakeIn(args, row,
           {largest, static_cast<float>(own.exponentials),
            static_cast<float>(own.logits + double{largest} * size), target_logit});
  }
}

template <typename T>
void GradientRow(const CrossEntropyArgs& args, int row) {
  const int size = args.targets[row] == kNoToken ? 0 : TokensOfGradient(args);
  T* values = args.d_logits.Row<T>(row);
  std::fill(values + size, values + args.d_logits.cols, T{});
  if (size == 0) return;
  const LogitGradient gradient = LogitGradientOf(args, row);
  ForEachVector(size, [&](int64_t i, auto count) DEEPPIPE_INLINED {
    Write(hn::MulAdd(Read(values + i, count), Splat(gradient.slope), Splat(gradient.offset)),
          values + i, count);
  });
  const int target = args.targets[row] - args.first_token;
  if (target >= 0 && target < size) Write(Splat(gradient.of_target), values + target, 1);
}

void CrossEntropyRows(const CrossEntropyArgs& args, const Share& share) {
  const bool bf16 = args.d_logits.dtype == DType::kBf16;
  for (int row = share.first; row < share.last; ++row) {
    if (args.losses) WriteLosses(args, row);
    if (args.d_logits) (bf16 ? GradientRow<Bf16> : GradientRow<float>)(args, row);
  }
}

// A value that at least `count` of the logits reach, and seldom many more. `lanes` has the largest
// logit that each lane has seen.
float FloorUnder(Vector lanes, size_t count) {
  if (count > kLanes) return -INFINITY;
  float values[kLanes];
  Write(hn::IfThenElse(hn::IsNaN(lanes), Splat(-INFINITY), lanes), values);
  std::nth_element(values, values + kLanes - count, values + kLanes);
  return values[kLanes - count];
}

// Keeps `best` sorted by insertion. Few vectors hold a logit that reaches `floor`.
void FindBest(const float* logits, int size, float floor, int32_t excluded,
              std::span<int32_t> best) {
  if (best.empty()) return;
  size_t found = 0;
  ForEachVector(size, [&](int64_t first, auto count) DEEPPIPE_INLINED {
    if (hn::AllTrue(kFloats, Read(logits + first, count) < Splat(floor))) return;
    const int end = std::min(size, static_cast<int>(first) + kLanes);
    for (auto token = static_cast<int32_t>(first); token < end; ++token) {
      if (token == excluded || (found == best.size() && !(logits[token] > logits[best.back()]))) {
        continue;
      }
      found = std::min(found + 1, best.size());
      size_t place = found - 1;
      for (; place > 0 && logits[token] > logits[best[place - 1]]; --place) {
        best[place] = best[place - 1];
      }
      best[place] = token;
    }
  });
}

void TopTokensRows(const TopTokensArgs& args, const Share& share) {
  const int size = args.logits.cols;
  auto* exponentials = Arena(share.scratch).Take<float>(size);
  for (int row = share.first; row < share.last; ++row) {
    const auto* logits = args.logits.Row<float>(row);
    const std::span tokens(args.tokens.Row<int32_t>(row), args.tokens.cols);
    tokens[0] = args.first_token;
    const Vector lanes = LargestByLane(logits, size);
    FindBest(logits, size, FloorUnder(lanes, tokens.size()), args.first_token, tokens.subspan(1));
    const float largest = Largest(lanes);
    const double log_sum =
        std::log(ExponentiateRow(logits, size, largest, exponentials).exponentials);
    *args.log_sum.Row<float>(row) = static_cast<float>(largest + log_sum);
    auto* log_prob = args.log_probs.Row<float>(row);
    for (const int32_t token : tokens) {
      *log_prob++ = static_cast<float>(double{logits[token]} - largest - log_sum);
    }
  }
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(ExponentiateRows);
HWY_EXPORT(CrossEntropyRows);
HWY_EXPORT(TopTokensRows);

}  // namespace

int64_t CrossEntropyScratchBytes(const Extents& extents) {
  return extents.logits * int64_t{sizeof(float)};
}

void Exponentiate(const ExponentiateArgs& args, ThreadPool& pool) {
  pool.Run(args.logits.rows, args.logits.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(ExponentiateRows)(args, share);
  });
}

void CrossEntropy(const CrossEntropyArgs& args, ThreadPool& pool) {
  pool.Run(args.sums.rows, args.d_logits.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(CrossEntropyRows)(args, share);
  });
}

void TopTokens(const TopTokensArgs& args, ThreadPool& pool) {
  pool.Run(args.logits.rows, args.logits.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(TopTokensRows)(args, share);
  });
}

}  // namespace deeppipe::cpu
#endif
