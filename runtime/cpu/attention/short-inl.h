// A block of short attention, in which a few queries meet all of their keys at once.
#if defined(DEEPPIPE_CPU_ATTENTION_SHORT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_ATTENTION_SHORT_INL_H
#undef DEEPPIPE_CPU_ATTENTION_SHORT_INL_H
#else
#define DEEPPIPE_CPU_ATTENTION_SHORT_INL_H
#endif

#include "runtime/arena.h"
#include "runtime/cpu/attention/head-inl.h"
#include "runtime/cpu/attention/products-inl.h"
#include "runtime/cpu/dropout-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

// A sentence's loops are so short that they mostly wait for their own results. So up to this many
// keys, two heads go through each loop together. A head's bits are the same either way.
inline constexpr int kMostPairedKeys = 64;

// The `staged` arrays stand in for tensors that a tile cannot read or write as they are.
struct ShortScratch {
  ShortScratch(Arena& arena, int keys, int width) {
    constexpr int64_t kMostQueries = 2 * int64_t{kMaxLanes};
    const int64_t padded = RoundUp(width, kMaxLanes);
    const int64_t rows = keys + std::min(keys, kMostPairedKeys);
    for (float** array : {&staged_queries, &staged_result}) {
      *array = arena.Take<float>(2 * kMostQueries * (padded + kMaxLanes));
    }
    for (float** array : {&weights, &d_weights, &key_words, &mask}) {
      *array = arena.Take<float>(kMostQueries * rows);
    }
    for (float** array : {&staged_columns, &staged_k, &staged_v, &staged_dk, &staged_dv}) {
      *array = arena.Take<float>(rows * padded);
    }
    draws = arena.Take<uint16_t>(DrawsPerRow(keys));
  }

  float *staged_queries, *staged_result;
  float *weights, *d_weights, *key_words, *mask;  // A row for each key, and a lane for each query.
  float *staged_columns, *staged_k, *staged_v, *staged_dk, *staged_dv;
  uint16_t* draws;
};

inline constexpr int kShortQueries = 2 * kLanes;

// Up to kShortQueries queries of kHeads neighbouring heads, and the keys that any of them sees.
// Tensors have the columns of all those heads.
template <typename T, int kHeads>
class ShortBlock {
  using Term = TermOf<T>;

  static constexpr int kStride = kHeads * kShortQueries;

 public:
  ShortBlock(const AttentionArgs& args, const Head& head, int first, const ShortScratch& scratch)
      : args_(args),
        head_(head),
        scratch_(scratch),
        rows_{head.queries.first + first, std::min(kShortQueries, head.queries.length - first)},
        seen_by_all_(args.causal ? first + 1 + head.keys.length - head.queries.length
                                 : head.keys.length),
        keys_(args.causal ? seen_by_all_ + rows_.length - 1 : head.keys.length) {}

  // `k` is RowWords, and `v` ColumnWords.
  void Forward(const Tensor& k, const Tensor& v) const {
    Score(k);
    WithMask([&](const auto& dropped) DEEPPIPE_INLINED {
      for (int lane = 0; lane < rows_.length; lane += kLanes) Softmax(lane, dropped);
    });
    MixKeys(v, args_.out);
  }

  // Adds into `dk` and `dv` if `accumulate` is set, and otherwise writes them.
  void Backward(const AttentionBackwardArgs& args, const BackwardKeys& keys,
                bool accumulate) const {
    Score(keys.k_rows);
    DotWithKeys(args.d_out, keys.v_rows, scratch_.d_weights);
    WithMask([&](const auto& dropped) DEEPPIPE_INLINED {
      for (int lane = 0; lane < rows_.length; lane += kLanes) SoftmaxBackward(lane, dropped);
    });
    MixQueries(scratch_.weights, args.d_out, keys.dv, accumulate);
    MixQueries(scratch_.d_weights, args_.q, keys.dk, accumulate);
    MixKeys(keys.k_columns, args.dq);
  }

 private:
  // Calls body(i, head) for each head's vector of the same key and queries as index `first`.
  template <typename Body>
  static HWY_INLINE void ForHeads(int64_t first, const Body& body) {
    Repeat<kHeads>([&](int64_t head)
                       DEEPPIPE_INLINED { body(first + head * kShortQueries, head); });
  }

  // to[key][query] = by_key[key] . by_query[query]
  void DotWithKeys(const Tensor& by_query, const Tensor& by_key, float* to) const {
    const int words = WordsFor<Term>(head_.width);
    PackRows<T>(head_.Of(by_query, rows_, kHeads), scratch_.staged_queries, kShortQueries);
    Multiply<Term, kHeads>(
        {.factors = {by_key.data, RowBytes(by_key), kWord, scratch_.staged_queries, kShortQueries,
                     words},
         .to = Tensor::Dense(to, DType::kF32, keys_, kStride).Cols(0, rows_.length),
         .steps = {words * kWord, int64_t{words} * kShortQueries, kShortQueries}});
  }

  // to[query] = the sum over keys of key_words[key][query] * by_key[key]
  void MixKeys(const Tensor& by_key, const Tensor& to) const {
    const Tensor part = head_.Of(to, rows_, kHeads);
    const Tensor written = Writable(part, scratch_.staged_result);
    Multiply<Term, kHeads>({.factors = {scratch_.key_words, kWord, kStride * kWord,
                                        by_key.Row<float>(), by_key.stride, WordsFor<Term>(keys_)},
                            .to = written.Cols(0, head_.width),
                            .steps = {kShortQueries * kWord, head_.width, head_.width},
                            .band = {.end = seen_by_all_}});
    WriteBack(written, part);
  }

  // to[key] = the sum over queries of weights[key][query] * by_query[query]
  // The weights are as KeepTerms leaves them.
  void MixQueries(const float* weights, const Tensor& by_query, const Tensor& to,
                  bool accumulate) const {
    const Tensor words = ColumnWords<T>(head_.Of(by_query, rows_, kHeads), scratch_.staged_queries);
    Multiply<Term, kHeads>({.factors = {weights, kStride * kWord, kWord, words.Row<float>(),
                                        words.stride, WordsFor<Term>(rows_.length)},
                            .to = to.Rows(0, keys_).Cols(0, head_.width),
                            .accumulate = accumulate,
                            .steps = {kShortQueries * kWord, head_.width, head_.width},
                            .band = {.first = 1 - seen_by_all_}});
  }

  // Leaves unscaled scores in `weights`, with minus infinity for a key that a query may not see.
  void Score(const Tensor& k) const {
    DotWithKeys(args_.q, k, scratch_.weights);
    for (int lane = 0; lane < rows_.length && args_.causal; lane += kLanes) {
      const auto last_seen = hn::Iota(kInts, 0) + hn::Set(kInts, seen_by_all_ - 1 + lane);
      for (int key = seen_by_all_ + lane; key < keys_; ++key) {
        const auto hidden = hn::RebindMask(kFloats, last_seen < hn::Set(kInts, key));
        ForHeads(int64_t{key} * kStride + lane, [&, scores = scratch_.weights](
                                                    int64_t i, int64_t /*head*/) DEEPPIPE_INLINED {
          Write(hn::IfThenElse(hidden, Splat(kMinusInfinity), Read(scores + i)), scores + i);
        });
      }
    }
  }

  float* LogSum(int query) const {
    return args_.log_sum.Row<float>(rows_.first + query) + head_.index;
  }

  // Calls body(dropped), where dropped(values, i) applies dropout to the vector at index i.
  template <typename Body>
  HWY_INLINE void WithMask(const Body& body) const {
    if constexpr (kHeads == 1) {
      if (args_.dropout.threshold != 0) {
        DrawMask();
        return body([mask = scratch_.mask](Vector values, int64_t i)
                        DEEPPIPE_INLINED { return values * Read(mask + i); });
      }
    }
    body([](Vector values, int64_t /*i*/) DEEPPIPE_INLINED { return values; });
  }

  template <typename Dropped>
  HWY_INLINE void Softmax(int lane, const Dropped& dropped) const {
    float* scores = scratch_.weights;
    const int64_t end = int64_t{keys_} * kStride;
    Vector largest[kHeads];
    Vector sums[kHeads];
    ForHeads(lane, [&](int64_t i, int64_t head) DEEPPIPE_INLINED {
      largest[head] = Read(scores + i);
      sums[head] = Zeros();
    });
    for (int64_t key = lane + kStride; key < end; key += kStride) {
      ForHeads(key, [&](int64_t i, int64_t head) DEEPPIPE_INLINED {
        largest[head] = hn::Max(largest[head], Read(scores + i));
      });
    }
    const Vector scale = Splat(head_.scale * kLog2E);
    for (int64_t key = lane; key < end; key += kStride) {
      ForHeads(key, [&](int64_t i, int64_t head) DEEPPIPE_INLINED {
        const Vector weight = Exp2((Read(scores + i) - largest[head]) * scale);
        Write(weight, scores + i);
        sums[head] += weight;
      });
    }
    Vector inverses[kHeads];
    float log_sums[kHeads][kLanes];
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
      inverses[head] = Splat(1) / sums[head];
      Write(hn::MulAdd(largest[head], Splat(head_.scale), hn::Log(kFloats, sums[head])),
            log_sums[head]);
    });
    WriteKeyWords<Term, kStride, kHeads>(scratch_.key_words, keys_, lane,
                                         [&](int64_t i, int head) DEEPPIPE_INLINED {
                                           return dropped(Read(scores + i) * inverses[head], i);
                                         });
    float* kept = LogSum(lane);
    const int queries = std::min(kLanes, rows_.length - lane);
    for (int i = 0; i < queries; ++i, kept += args_.log_sum.stride) {
      Repeat<kHeads>([&](int head) DEEPPIPE_INLINED { kept[head] = log_sums[head][i]; });
    }
  }

  // Turns scores into weights, and the weights' gradient into that of the unscaled scores, which
  // also goes into `key_words`.
  template <typename Dropped>
  HWY_INLINE void SoftmaxBackward(int lane, const Dropped& dropped) const {
    float* scores = scratch_.weights;
    float* gradients = scratch_.d_weights;
    const int64_t end = int64_t{keys_} * kStride;
    const Vector scale = Splat(head_.scale);
    Vector log_sums[kHeads];
    Vector means[kHeads];
    Repeat<kHeads>([&](int head) DEEPPIPE_INLINED {
      log_sums[head] = LogSums(lane, head);
      means[head] = Zeros();
    });
    for (int64_t key = lane; key < end; key += kStride) {
      ForHeads(key, [&](int64_t i, int64_t head) DEEPPIPE_INLINED {
        // A weight is at most 1, whatever the rounding of a huge score.
        const Vector log_weight =
            hn::Min(Zeros(), hn::MulSub(Read(scores + i), scale, log_sums[head]));
        const Vector weight = Exp2(log_weight * Splat(kLog2E));
        Write(weight, scores + i);
        means[head] = hn::MulAdd(weight, dropped(Read(gradients + i), i), means[head]);
      });
    }
    WriteKeyWords<Term, kStride, kHeads>(
        scratch_.key_words, keys_, lane, [&](int64_t i, int head) DEEPPIPE_INLINED {
          const Vector weight = Read(scores + i);
          const Vector gradient = weight * scale * (dropped(Read(gradients + i), i) - means[head]);
          KeepTerms<Term>(dropped(weight, i), scores, i, lane);
          KeepTerms<Term>(gradient, gradients, i, lane);
          return gradient;
        });
  }

  // The lanes past the last query repeat it, as they do in the scores.
  HWY_INLINE Vector LogSums(int lane, int head) const {
    const auto queries = hn::Min(hn::Iota(kInts, 0), hn::Set(kInts, rows_.length - 1 - lane));
    return hn::GatherIndex(kFloats, LogSum(lane) + head,
                           queries * hn::Set(kInts, args_.log_sum.stride));
  }

  void DrawMask() const {
    const Dropout& dropout = args_.dropout;
    const Drawer drawer(dropout, args_.heads);
    std::fill_n(scratch_.mask, int64_t{keys_} * kStride, 0.0F);
    for (int query = 0; query < rows_.length; ++query) {
      drawer.Draw<1>((rows_.first + query) * args_.heads + head_.index, keys_, scratch_.draws);
      for (int64_t key = 0; key < keys_; ++key) {
        const bool kept = scratch_.draws[key] >= dropout.threshold;
        scratch_.mask[key * kStride + query] = static_cast<float>(kept) * dropout.scale;
      }
    }
  }

  const AttentionArgs& args_;
  const Head& head_;
  const ShortScratch& scratch_;
  RowSpan rows_;
  int seen_by_all_;
  int keys_;
};

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
