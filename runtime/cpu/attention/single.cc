// Attention for a sequence with one query, as each hypothesis has in decoding. The other kernels
// give a query to each lane, and here would leave all but one idle. This one gives a key to each,
// and adds in the short kernel's order, so the two have equal bits.

#include "runtime/arena.h"
#include "runtime/cpu/attention/heads.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention/single.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/attention/head-inl.h"
#include "runtime/cpu/attention/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// The heads that go through each loop together, which hides its latency.
constexpr int kMostHeads = 4;

struct SingleScratch {
  SingleScratch(Arena& arena, int keys, int width)
      : stride(RoundUp(keys, kMaxLanes)),
        query(arena.Take<float>(kMostHeads * RoundUp(width, kMaxLanes))),
        packed_keys(
            arena.Take<float>(kMaxLanes * (kMostHeads * RoundUp(width, kMaxLanes) + kMaxLanes))),
        weights(arena.Take<float>(kMostHeads * stride)) {}

  int64_t stride;  // Between the heads' weights.
  float* query;
  float* packed_keys;
  float* weights;
};

// Writes whole vectors of unscaled scores, with minus infinity past the last key. Each head's keys
// lie `key_step` words after those of the head before.
template <typename T, int kHeads>
HWY_INLINE void Score(const Tensor& q, const Tensor& k, int64_t key_step,
                      const SingleScratch& scratch, Vector* largest) {
  const std::byte* query = RowWords<T>(q, scratch.query).data;
  const int64_t words = WordsFor<TermOf<T>>(q.cols / kHeads);
  Repeat<kHeads>([&](int head) DEEPPIPE_INLINED { largest[head] = Splat(kMinusInfinity); });
  for (int first = 0; first < k.rows; first += kLanes) {
    const int keys = std::min(kLanes, k.rows - first);
    PackRows<T>(k.Rows(first, keys), scratch.packed_keys, kLanes);
    Vector sums[kHeads];
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED { sums[head] = Zeros(); });
    for (int64_t word = 0; word < words; ++word) {
      Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
        sums[head] = MulAddWordAt<TermOf<T>>(
            query + (head * words + word) * kWord,
            Read(scratch.packed_keys + (head * key_step + word) * kLanes), sums[head]);
      });
    }
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
      const Vector scores = FirstOf(sums[head], keys, Splat(kMinusInfinity));
      Write(scores, scratch.weights + head * scratch.stride + first);
      largest[head] = hn::Max(largest[head], scores);
    });
  }
  Repeat<kHeads>([&](int head)
                     DEEPPIPE_INLINED { largest[head] = hn::MaxOfLanes(kFloats, largest[head]); });
}

// Turns the scores into terms that hold the weights, and writes the softmaxes' log-sums.
template <typename Term, int kHeads>
HWY_INLINE void Softmax(const Head& first, const Vector* largest, const SingleScratch& scratch,
                        float* log_sums) {
  const int keys = first.keys.length;
  const auto for_heads = [&](const auto& body) DEEPPIPE_INLINED {
    Repeat<kHeads>([&](int head)
                       DEEPPIPE_INLINED { body(head, scratch.weights + head * scratch.stride); });
  };
  for (int key = 0; key < keys; key += kLanes) {
    for_heads([&](int head, float* weights) DEEPPIPE_INLINED {
      Write(Exp2((Read(weights + key) - largest[head]) * Splat(first.scale * kLog2E)),
            weights + key);
    });
  }
  float sums[kHeads] = {};
  for (int key = 0; key < keys; ++key) {
    for_heads([&](int head, const float* weights) DEEPPIPE_INLINED { sums[head] += weights[key]; });
  }
  for_heads([&](int head, float* weights) DEEPPIPE_INLINED {
    const Vector inverse = Splat(1 / sums[head]);
    for (int key = 0; key < keys; key += kLanes)
      KeepTerms<Term>(Read(weights + key) * inverse, weights, key, key);
    log_sums[head] = hn::GetLane(
        hn::MulAdd(largest[head], Splat(first.scale), hn::Log(kFloats, Splat(sums[head]))));
  });
}

// out = the sum over keys of weights[key] * v[key]. Each head's values lie `step` after the last's.
template <typename T, int kHeads>
HWY_INLINE void Mix(const SingleScratch& scratch, const Tensor& v, int64_t step, T* out) {
  using Term = TermOf<T>;
  ForEachVector(v.cols, [&](int64_t col, auto count) DEEPPIPE_INLINED {
    Vector sums[kHeads];
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED { sums[head] = Zeros(); });
    for (int key = 0, word = 0; key < v.rows; key += kTermsPerWord<Term>, ++word) {
      Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
        const Vector values =
            ReadWords(v.Row<T>(key) + head * step + col, v.stride, key + 1 < v.rows, count);
        const float* weight = scratch.weights + head * scratch.stride + word;
        sums[head] =
            MulAddWordAt<Term>(reinterpret_cast<const std::byte*>(weight), values, sums[head]);
      });
    }
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
      Write(sums[head], out + int64_t{head} * v.cols + col, count);
    });
  });
}

// The heads either have keys of their own, or all share one head's.
template <typename T, int kHeads>
HWY_NOINLINE void Attend(const AttentionArgs& args, const Head& head,
                         const SingleScratch& scratch) {
  const bool shared = head.group > 1;
  const Tensor v = head.KeysOf(args.v, shared ? 1 : kHeads);
  // The values come from memory while the scores are found.
  for (int key = 0; key < std::min(v.rows, kLanes * 2); ++key) {
    for (int col = 0; col < v.cols; col += 64 / sizeof(T)) __builtin_prefetch(v.Row<T>(key) + col);
  }
  Vector largest[kHeads];
  Score<T, kHeads>(head.Of(args.q, head.queries, kHeads), head.KeysOf(args.k, shared ? 1 : kHeads),
                   shared ? 0 : WordsFor<TermOf<T>>(head.width), scratch, largest);
  Softmax<TermOf<T>, kHeads>(head, largest, scratch,
                             args.log_sum.Row<float>(head.queries.first) + head.index);
  Mix<T, kHeads>(scratch, v.Cols(0, head.width), shared ? 0 : head.width,
                 head.Of(args.out, head.queries).template Row<T>());
}

template <typename T>
void SingleHeadsAs(const AttentionArgs& args, const Share& share) {
  constexpr decltype(&Attend<T, 1>) kByHeads[kMostHeads] = {Attend<T, 1>, Attend<T, 2>,
                                                            Attend<T, 3>, Attend<T, 4>};
  Head head(args, share.first);
  Arena arena(share.scratch);
  const SingleScratch scratch(arena, head.keys.length, head.width);
  for (int left = share.last - share.first; left > 0;) {
    const int alike = head.group == 1 ? left : (head.key_index + 1) * head.group - head.index;
    // A word may not hold terms of two heads.
    const int heads = head.width % 2 == 0 ? std::min({left, alike, kMostHeads}) : 1;
    kByHeads[heads - 1](args, head, scratch);
    for (int i = 0; i < heads; ++i, --left) head.Next();
  }
}

void SingleHeads(const AttentionArgs& args, const Share& share) {
  (args.q.dtype == DType::kBf16 ? SingleHeadsAs<Bf16> : SingleHeadsAs<float>)(args, share);
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(SingleHeads);

}  // namespace

void SingleForward(const AttentionArgs& args, const Share& share) {
  HWY_DYNAMIC_DISPATCH(SingleHeads)(args, share);
}

}  // namespace deeppipe::cpu
#endif
