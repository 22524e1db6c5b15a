// Attention for long sequences, without dropout. A block of queries meets its keys a tile at a
// time, with a running softmax.
#if defined(DEEPPIPE_CPU_ATTENTION_LONG_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_ATTENTION_LONG_INL_H
#undef DEEPPIPE_CPU_ATTENTION_LONG_INL_H
#else
#define DEEPPIPE_CPU_ATTENTION_LONG_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cfloat>

#include "runtime/cpu/attention/head-inl.h"
#include "runtime/cpu/attention/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

template <typename T>
class LongBlock {
  using Term = TermOf<T>;

 public:
  static constexpr int kQueries = kTileQueries;

  LongBlock(const AttentionArgs& args, const Head& head, int first, const Scratch& scratch)
      : args_(args),
        head_(head),
        scratch_(scratch),
        rows_{head.queries.first + first, std::min(kQueries, head.queries.length - first)},
        seen_by_all_(args.causal ? first + 1 + head.keys.length - head.queries.length
                                 : head.keys.length),
        keys_(args.causal ? seen_by_all_ + rows_.length - 1 : head.keys.length),
        result_(Padded(head.Of(args.q, rows_), scratch.staged_result)) {}

  // `k` is RowWords, and `v` ColumnWords.
  void Forward(const Tensor& k, const Tensor& v) const {
    PackRows<T>(head_.Of(args_.q, rows_), scratch_.staged_queries, kQueries);
    RunningSoftmax softmax = {};
    std::ranges::fill(softmax.largest, -FLT_MAX);
    for (int first = 0; first < keys_; first += kTileKeys) {
      const RowSpan tile = {first, std::min(kTileKeys, keys_ - first)};
      Score(k, tile);
      for (int lane = 0; lane < rows_.length; lane += kLanes) Absorb(tile, lane, softmax);
      if (first > 0) ScaleResult(softmax.factors);
      MixKeys(v, tile);
    }
    Finish(softmax);
  }

  // Adds into `dk` and `dv` if `accumulate` is set, and otherwise writes them.
  void Backward(const AttentionBackwardArgs& args, const BackwardKeys& keys,
                bool accumulate) const {
    const Tensor q = head_.Of(args_.q, rows_);
    const Tensor d_out = head_.Of(args.d_out, rows_);
    PackRows<T>(q, scratch_.staged_queries, kQueries);
    PackRows<T>(d_out, scratch_.staged_d_out, kQueries);
    const Tensor q_columns = PackedColumns<T>(q, scratch_.query_columns);
    const Tensor d_out_columns = PackedColumns<T>(d_out, scratch_.d_out_columns);
    const QueryTerms terms = TermsOf(d_out);
    for (int first = 0; first < keys_; first += kTileKeys) {
      const RowSpan tile = {first, std::min(kTileKeys, keys_ - first)};
      Score(keys.k_rows, tile);
      DotWithKeys(scratch_.staged_d_out, keys.v_rows, tile, scratch_.d_weights);
      for (int lane = 0; lane < rows_.length; lane += kLanes) SoftmaxBackward(tile, lane, terms);
      MixQueries(scratch_.weights, d_out_columns, keys.dv.Rows(first, tile.length), accumulate);
      MixQueries(scratch_.d_weights, q_columns, keys.dk.Rows(first, tile.length), accumulate);
      MixKeys(keys.k_columns, tile);
    }
    CopyBlock(result_, head_.Of(args.dq, rows_));
  }

 private:
  // Each array has an entry for every query.
  struct RunningSoftmax {
    float largest[kQueries];  // Of the unscaled scores so far.
    float sums[kQueries];     // Of their exponentials, relative to the largest.
    float factors[kQueries];  // By which the result must be multiplied next.
  };
  struct QueryTerms {
    float log_sums[kQueries];  // To the base 2.
    float means[kQueries];     // Of the weights' gradients, which is d_out . out.
  };

  // to[key][query] = by_key[key] . packed[query]
  void DotWithKeys(const float* packed, const Tensor& by_key, RowSpan tile, float* to) const {
    Multiply<Term>({by_key.Rows(tile.first, 1).data, RowBytes(by_key), kWord, packed, kQueries,
                    WordsFor<Term>(head_.width)},
                   Tensor::Dense(to, DType::kF32, tile.length, kQueries).Cols(0, rows_.length));
  }

  // result[query] += the sum over the tile of key_words[key][query] * by_key[key]
  void MixKeys(const Tensor& by_key, RowSpan tile) const {
    Multiply<Term>(
        {scratch_.key_words, kWord, kQueries * kWord, by_key.Row<float>(WordsFor<Term>(tile.first)),
         by_key.stride, WordsFor<Term>(tile.length)},
        result_, /*accumulate=*/tile.first > 0);
  }

  // to[key] = the sum over queries of weights[key][query] * columns[query]
  void MixQueries(const float* weights, const Tensor& columns, const Tensor& to,
                  bool accumulate) const {
    Multiply<Term>({weights, kQueries * kWord, kWord, columns.Row<float>(), columns.stride,
                    WordsFor<Term>(rows_.length)},
                   to, accumulate);
  }

  // Leaves unscaled scores in `weights`, with minus infinity for a key that a query may not see.
  void Score(const Tensor& k, RowSpan tile) const {
    DotWithKeys(scratch_.staged_queries, k, tile, scratch_.weights);
    const int seen = seen_by_all_ - tile.first;
    for (int lane = 0; lane < rows_.length && args_.causal; lane += kLanes) {
      const auto last_seen = hn::Iota(kInts, 0) + hn::Set(kInts, seen - 1 + lane);
      for (int key = std::max(0, seen + lane); key < tile.length; ++key) {
        float* scores = scratch_.weights + int64_t{key} * kQueries + lane;
        const auto hidden = hn::RebindMask(kFloats, last_seen < hn::Set(kInts, key));
        Write(hn::IfThenElse(hidden, Splat(kMinusInfinity), Read(scores)), scores);
      }
    }
  }

  // Leaves the tile's exponentials in `key_words`.
  HWY_INLINE void Absorb(RowSpan tile, int lane, RunningSoftmax& softmax) const {
    const float* scores = scratch_.weights;
    const Vector before = Read(softmax.largest + lane);
    Vector largest = before;
    for (int64_t i = lane; i < int64_t{tile.length} * kQueries; i += kQueries) {
      largest = hn::Max(largest, Read(scores + i));
    }
    const Vector scale = Splat(head_.scale * kLog2E);
    const Vector factor = Exp2((before - largest) * scale);
    Vector sum = Zeros();
    WriteKeyWords<Term, kQueries>(
        scratch_.key_words, tile.length, lane, [&](int64_t i) DEEPPIPE_INLINED {
          const Vector weight = Exp2((Read(scores + i) - largest) * scale);
          sum += weight;
          return weight;
        });
    Write(largest, softmax.largest + lane);
    Write(hn::MulAdd(Read(softmax.sums + lane), factor, sum), softmax.sums + lane);
    Write(factor, softmax.factors + lane);
  }

  void ScaleResult(const float* factors) const {
    for (int query = 0; query < rows_.length; ++query) {
      if (factors[query] == 1) continue;
      auto* row = result_.Row<float>(query);
      for (int i = 0; i < result_.cols; i += kLanes) {
        Write(Read(row + i) * Splat(factors[query]), row + i);
      }
    }
  }

  float* LogSum(int query) const {
    return args_.log_sum.Row<float>(rows_.first + query) + head_.index;
  }

  void Finish(RunningSoftmax& softmax) const {
    float log_sums[kQueries] = {};
    for (int lane = 0; lane < rows_.length; lane += kLanes) {
      const Vector sum = Read(softmax.sums + lane);
      Write(Splat(1) / sum, softmax.factors + lane);
      Write(hn::MulAdd(Read(softmax.largest + lane), Splat(head_.scale), hn::Log(kFloats, sum)),
            log_sums + lane);
    }
    for (int query = 0; query < rows_.length; ++query) *LogSum(query) = log_sums[query];
    ScaleResult(softmax.factors);
    CopyBlock(result_, head_.Of(args_.out, rows_));
  }

  QueryTerms TermsOf(const Tensor& d_out) const {
    const Tensor out = head_.Of(args_.out, rows_);
    QueryTerms terms = {};
    for (int query = 0; query < rows_.length; ++query) {
      Vector sum = Zeros();
      ForEachVector(out.cols, [&](int64_t i, auto count) DEEPPIPE_INLINED {
        sum = hn::MulAdd(Read(out.Row<T>(query) + i, count), Read(d_out.Row<T>(query) + i, count),
                         sum);
      });
      terms.means[query] = Total(sum);
      terms.log_sums[query] = *LogSum(query) * kLog2E;
    }
    return terms;
  }

  // Turns scores into weights, and the weights' gradient into that of the unscaled scores, which
  // also goes into `key_words`.
  HWY_INLINE void SoftmaxBackward(RowSpan tile, int lane, const QueryTerms& terms) const {
    float* scores = scratch_.weights;
    float* gradients = scratch_.d_weights;
    const Vector log_sum = Read(terms.log_sums + lane);
    const Vector mean = Read(terms.means + lane);
    const Vector scale = Splat(head_.scale);
    const Vector to_base_two = Splat(head_.scale * kLog2E);
    WriteKeyWords<Term, kQueries>(
        scratch_.key_words, tile.length, lane, [&](int64_t i) DEEPPIPE_INLINED {
          // A weight is at most 1, whatever the rounding of a huge score.
          const Vector weight =
              Exp2(hn::Min(Zeros(), hn::MulSub(Read(scores + i), to_base_two, log_sum)));
          const Vector gradient = weight * scale * (Read(gradients + i) - mean);
          KeepTerms<Term>(weight, scores, i, lane);
          KeepTerms<Term>(gradient, gradients, i, lane);
          return gradient;
        });
  }

  const AttentionArgs& args_;
  const Head& head_;
  const Scratch& scratch_;
  RowSpan rows_;
  int seen_by_all_;
  int keys_;
  Tensor result_;  // The output, or the queries' gradient, as it is summed in fp32.
};

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
