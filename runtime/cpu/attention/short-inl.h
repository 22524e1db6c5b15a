// A block of short attention, in which a few queries meet all of their keys at once.
#if defined(DEEPPIPE_CPU_ATTENTION_SHORT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_ATTENTION_SHORT_INL_H
#undef DEEPPIPE_CPU_ATTENTION_SHORT_INL_H
#else
#define DEEPPIPE_CPU_ATTENTION_SHORT_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include "runtime/arena.h"
#include "runtime/cpu/attention/head-inl.h"
#include "runtime/cpu/attention/products-inl.h"
#include "runtime/cpu/dropout-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

// The `staged` arrays stand in for tensors that a tile cannot read or write as they are.
struct ShortScratch {
  ShortScratch(Arena& arena, int keys, int width) {
    constexpr int64_t kMostQueries = 2 * int64_t{kMaxLanes};
    const int64_t padded = RoundUp(width, kMaxLanes);
    for (float** array : {&staged_queries, &staged_result}) {
      *array = arena.Take<float>(kMostQueries * (padded + kMaxLanes));
    }
    for (float** array : {&weights, &d_weights, &key_words, &mask}) {
      *array = arena.Take<float>(kMostQueries * keys);
    }
    for (float** array : {&staged_columns, &staged_k, &staged_v, &staged_dk, &staged_dv}) {
      *array = arena.Take<float>(keys * padded);
    }
    draws = arena.Take<uint16_t>(DrawsPerRow(keys));
  }

  float *staged_queries, *staged_result;
  float *weights, *d_weights, *key_words, *mask;  // A row for each key, and a lane for each query.
  float *staged_columns, *staged_k, *staged_v, *staged_dk, *staged_dv;
  uint16_t* draws;
};

// Up to kQueries queries of a head, and the keys that any of them sees.
template <typename T>
class ShortBlock {
  using Term = TermOf<T>;

 public:
  static constexpr int kQueries = 2 * kLanes;

  ShortBlock(const AttentionArgs& args, const Head& head, int first, const ShortScratch& scratch)
      : args_(args),
        head_(head),
        scratch_(scratch),
        rows_{head.queries.first + first, std::min(kQueries, head.queries.length - first)},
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
  // to[key][query] = by_key[key] . by_query[query]
  void DotWithKeys(const Tensor& by_query, const Tensor& by_key, float* to) const {
    PackRows<T>(head_.Of(by_query, rows_), scratch_.staged_queries, kQueries);
    Multiply<Term>({by_key.data, RowBytes(by_key), kWord, scratch_.staged_queries, kQueries,
                    WordsFor<Term>(head_.width)},
                   Tensor::Dense(to, DType::kF32, keys_, kQueries).Cols(0, rows_.length));
  }

  // to[query] = the sum over keys of key_words[key][query] * by_key[key]
  void MixKeys(const Tensor& by_key, const Tensor& to) const {
    const Tensor part = head_.Of(to, rows_);
    const Tensor written = Writable(part, scratch_.staged_result);
    Multiply<Term>({scratch_.key_words, kWord, kQueries * kWord, by_key.Row<float>(), by_key.stride,
                    WordsFor<Term>(keys_)},
                   written);
    WriteBack(written, part);
  }

  // to[key] = the sum over queries of weights[key][query] * by_query[query]
  // The weights are as KeepTerms leaves them.
  void MixQueries(const float* weights, const Tensor& by_query, const Tensor& to,
                  bool accumulate) const {
    const Tensor words = ColumnWords<T>(head_.Of(by_query, rows_), scratch_.staged_queries);
    Multiply<Term>({weights, kQueries * kWord, kWord, words.Row<float>(), words.stride,
                    WordsFor<Term>(rows_.length)},
                   to.Rows(0, keys_), accumulate);
  }

  // Leaves unscaled scores in `weights`, with minus infinity for a key that a query may not see.
  void Score(const Tensor& k) const {
    DotWithKeys(args_.q, k, scratch_.weights);
    for (int lane = 0; lane < rows_.length && args_.causal; lane += kLanes) {
      const auto last_seen = hn::Iota(kInts, 0) + hn::Set(kInts, seen_by_all_ - 1 + lane);
      for (int key = seen_by_all_ + lane; key < keys_; ++key) {
        float* scores = scratch_.weights + int64_t{key} * kQueries + lane;
        const auto hidden = hn::RebindMask(kFloats, last_seen < hn::Set(kInts, key));
        Write(hn::IfThenElse(hidden, Splat(kMinusInfinity), Read(scores)), scores);
      }
    }
  }

  float* LogSum(int query) const {
    return args_.log_sum.Row<float>(rows_.first + query) + head_.index;
  }

  // Calls body(dropped), where dropped(values, i) applies dropout to the vector at index i.
  template <typename Body>
  HWY_INLINE void WithMask(const Body& body) const {
    if (args_.dropout.threshold == 0) {
      return body([](Vector values, int64_t /*i*/) DEEPPIPE_INLINED { return values; });
    }
    DrawMask();
    body([mask = scratch_.mask](Vector values, int64_t i)
             DEEPPIPE_INLINED { return values * Read(mask + i); });
  }

  template <typename Dropped>
  HWY_INLINE void Softmax(int lane, const Dropped& dropped) const {
    float* scores = scratch_.weights;
    const int64_t end = int64_t{keys_} * kQueries;
    Vector largest = Read(scores + lane);
    for (int64_t i = lane + kQueries; i < end; i += kQueries) {
      largest = hn::Max(largest, Read(scores + i));
    }
    const Vector scale = Splat(head_.scale * kLog2E);
    Vector sum = Zeros();
    for (int64_t i = lane; i < end; i += kQueries) {
      const Vector weight = Exp2((Read(scores + i) - largest) * scale);
      Write(weight, scores + i);
      sum += weight;
    }
    const Vector inverse = Splat(1) / sum;
    WriteKeyWords<Term, kQueries>(scratch_.key_words, keys_, lane, [&](int64_t i) DEEPPIPE_INLINED {
      return dropped(Read(scores + i) * inverse, i);
    });
    float log_sums[kLanes];
    Write(hn::MulAdd(largest, Splat(head_.scale), hn::Log(kFloats, sum)), log_sums);
    const int queries = std::min(kLanes, rows_.length - lane);
    for (int i = 0; i < queries; ++i) *LogSum(lane + i) = log_sums[i];
  }

  // Turns scores into weights, and the weights' gradient into that of the unscaled scores, which
  // also goes into `key_words`.
  template <typename Dropped>
  HWY_INLINE void SoftmaxBackward(int lane, const Dropped& dropped) const {
    float* scores = scratch_.weights;
    float* gradients = scratch_.d_weights;
    const int64_t end = int64_t{keys_} * kQueries;
    const Vector log_sum = LogSums(lane);
    const Vector scale = Splat(head_.scale);
    Vector mean = Zeros();
    for (int64_t i = lane; i < end; i += kQueries) {
      // A weight is at most 1, whatever the rounding of a huge score.
      const Vector log_weight = hn::Min(Zeros(), hn::MulSub(Read(scores + i), scale, log_sum));
      const Vector weight = Exp2(log_weight * Splat(kLog2E));
      Write(weight, scores + i);
      mean = hn::MulAdd(weight, dropped(Read(gradients + i), i), mean);
    }
    WriteKeyWords<Term, kQueries>(scratch_.key_words, keys_, lane, [&](int64_t i) DEEPPIPE_INLINED {
      const Vector weight = Read(scores + i);
      const Vector gradient = weight * scale * (dropped(Read(gradients + i), i) - mean);
      KeepTerms<Term>(dropped(weight, i), scores, i, lane);
      KeepTerms<Term>(gradient, gradients, i, lane);
      return gradient;
    });
  }

  // The lanes past the last query repeat it, as they do in the scores.
  HWY_INLINE Vector LogSums(int lane) const {
    const auto queries = hn::Min(hn::Iota(kInts, 0), hn::Set(kInts, rows_.length - 1 - lane));
    return hn::GatherIndex(kFloats, LogSum(lane), queries * hn::Set(kInts, args_.log_sum.stride));
  }

  void DrawMask() const {
    const Dropout& dropout = args_.dropout;
    const Drawer drawer(dropout);
    std::fill_n(scratch_.mask, int64_t{keys_} * kQueries, 0.0F);
    for (int query = 0; query < rows_.length; ++query) {
      drawer.Draw<1>((rows_.first + query) * args_.heads + head_.index, keys_, scratch_.draws);
      for (int64_t key = 0; key < keys_; ++key) {
        const bool kept = scratch_.draws[key] >= dropout.threshold;
        scratch_.mask[key * kQueries + query] = static_cast<float>(kept) * dropout.scale;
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
