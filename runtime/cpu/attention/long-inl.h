// A block of long attention, in which queries meet their keys a tile at a time, with a running
// softmax.
#if defined(DEEPPIPE_CPU_ATTENTION_LONG_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPPIPE_CPU_ATTENTION_LONG_INL_H
#undef DEEPPIPE_CPU_ATTENTION_LONG_INL_H
#else
#define DEEPPIPE_CPU_ATTENTION_LONG_INL_H
#endif

#include <atomic>
#include <cfloat>

#include "runtime/arena.h"
#include "runtime/cpu/attention/head-inl.h"
#include "runtime/cpu/attention/products-inl.h"
#include "runtime/cpu/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {

// Scores are worked on in tiles of this size, which stay in cache. A row of a tile takes an odd
// number of cache lines, which spreads a column over all of the cache's sets.
inline constexpr int kTileQueries = 64;
inline constexpr int kTileKeys = 96;
inline constexpr int kTileStride = kTileQueries + kMaxLanes;

// A block uses the arrays of the thread that runs it. Those with a row for each of the head's keys,
// and `turns`, are used only by way of the thread that took the head.
struct LongScratch {
  LongScratch(Arena& arena, int keys, int width) {
    const int64_t padded = RoundUp(width, kMaxLanes);
    for (float** array :
         {&staged_queries, &staged_result, &staged_d_out, &query_columns, &d_out_columns}) {
      *array = arena.Take<float>(kTileStride * (padded + kMaxLanes));
    }
    for (float** array : {&weights, &d_weights, &key_words}) {
      *array = arena.Take<float>(int64_t{kTileKeys} * kTileStride);
    }
    for (float** array : {&staged_columns, &staged_k, &staged_v, &staged_dk, &staged_dv}) {
      *array = arena.Take<float>(keys * padded);
    }
    turns = arena.Take<int>(CeilDiv(keys, kTileKeys));
  }

  float *staged_queries, *staged_result, *staged_d_out, *query_columns, *d_out_columns;
  float *weights, *d_weights, *key_words;  // A row for each key, and a lane for each query.
  float *staged_columns, *staged_k, *staged_v, *staged_dk, *staged_dv;
  int* turns;
};

// Blocks add into a tile of the keys' gradients in a fixed order, whichever threads run them. A
// block's turn must come before those of the blocks that see fewer keys.
struct Turn {
  int* turns;  // For each tile, how many blocks have added into it.
  int own;
};

template <typename T>
class LongBlock {
  using Term = TermOf<T>;

  static constexpr int kQueries = kTileQueries;
  static constexpr int kStride = kTileStride;

 public:
  LongBlock(const AttentionArgs& args, const Head& head, int first, const LongScratch& scratch)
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
    PackRows<T>(head_.Of(args_.q, rows_), scratch_.staged_queries, kStride);
    RunningSoftmax softmax = {};
    std::ranges::fill(softmax.largest, -FLT_MAX);
    for (int first = 0; first < keys_; first += kTileKeys) {
      const RowSpan tile = {first, std::min(kTileKeys, keys_ - first)};
      Score(k, tile);
      for (int lane = 0; lane < rows_.length; lane += kLanes) Absorb(tile, lane, softmax);
      if (first > 0) ScaleResult(softmax.factors);
      MixKeys(v, scratch_.weights, tile);
    }
    Finish(softmax);
  }

  // The block with the first turn writes `dk` and `dv`, and the others add into them.
  void Backward(const AttentionBackwardArgs& args, const BackwardKeys& keys, Turn turn) const {
    const Tensor q = head_.Of(args_.q, rows_);
    const Tensor d_out = head_.Of(args.d_out, rows_);
    PackRows<T>(q, scratch_.staged_queries, kStride);
    PackRows<T>(d_out, scratch_.staged_d_out, kStride);
    const Tensor q_columns = PackedColumns<T>(q, scratch_.query_columns);
    const Tensor d_out_columns = PackedColumns<T>(d_out, scratch_.d_out_columns);
    const QueryTerms terms = TermsOf(d_out);
    for (int first = 0; first < keys_; first += kTileKeys) {
      const RowSpan tile = {first, std::min(kTileKeys, keys_ - first)};
      Score(keys.k_rows, tile);
      DotWithKeys(scratch_.staged_d_out, keys.v_rows, tile, scratch_.d_weights);
      for (int lane = 0; lane < rows_.length; lane += kLanes) SoftmaxBackward(tile, lane, terms);
      MixKeys(keys.k_columns, scratch_.d_weights, tile);
      const std::atomic_ref taken(turn.turns[first / kTileKeys]);
      WaitUntil([&] { return taken.load(std::memory_order_acquire) == turn.own; });
      MixQueries(scratch_.weights, d_out_columns, keys.dv.Rows(first, tile.length), turn.own > 0);
      MixQueries(scratch_.d_weights, q_columns, keys.dk.Rows(first, tile.length), turn.own > 0);
      taken.store(turn.own + 1, std::memory_order_release);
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
    Multiply<Term>({{by_key.Rows(tile.first, 1).data, RowBytes(by_key), kWord, packed, kStride,
                     WordsFor<Term>(head_.width)},
                    Tensor::Dense(to, DType::kF32, tile.length, kStride).Cols(0, rows_.length)});
  }

  // Where the words that pair the rows of `weights` go. With one term to a word, they are the same.
  float* KeyWords(float* weights) const {
    return kTermsPerWord<Term> == 1 ? weights : scratch_.key_words;
  }

  // result[query] += the sum over the tile of weights[key][query] * by_key[key]
  void MixKeys(const Tensor& by_key, float* weights, RowSpan tile) const {
    Multiply<Term>(
        {{KeyWords(weights), kWord, kStride * kWord, by_key.Row<float>(WordsFor<Term>(tile.first)),
          by_key.stride, WordsFor<Term>(tile.length)},
         result_,
         /*accumulate=*/tile.first > 0});
  }

  // to[key] = the sum over queries of weights[key][query] * columns[query]
  void MixQueries(const float* weights, const Tensor& columns, const Tensor& to,
                  bool accumulate) const {
    Multiply<Term>({{weights, kStride * kWord, kWord, columns.Row<float>(), columns.stride,
                     WordsFor<Term>(rows_.length)},
                    to,
                    accumulate});
  }

  // Leaves unscaled scores in `weights`, with minus infinity for a key that a query may not see.
  void Score(const Tensor& k, RowSpan tile) const {
    DotWithKeys(scratch_.staged_queries, k, tile, scratch_.weights);
    const int seen = seen_by_all_ - tile.first;
    for (int lane = 0; lane < rows_.length && args_.causal; lane += kLanes) {
      const auto last_seen = hn::Iota(kInts, 0) + hn::Set(kInts, seen - 1 + lane);
      for (int key = std::max(0, seen + lane); key < tile.length; ++key) {
        float* scores = scratch_.weights + int64_t{key} * kStride + lane;
        const auto hidden = hn::RebindMask(kFloats, last_seen < hn::Set(kInts, key));
        Write(hn::IfThenElse(hidden, Splat(kMinusInfinity), Read(scores)), scores);
      }
    }
  }

  // Leaves the tile's exponentials in KeyWords.
  HWY_INLINE void Absorb(RowSpan tile, int lane, RunningSoftmax& softmax) const {
    const float* scores = scratch_.weights;
    const Vector before = Read(softmax.largest + lane);
    Vector largest = before;
    for (int64_t i = lane; i < int64_t{tile.length} * kStride; i += kStride) {
      largest = hn::Max(largest, Read(scores + i));
    }
    const Vector scale = Splat(head_.scale * kLog2E);
    const Vector factor = Exp2((before - largest) * scale);
    Vector sum = Zeros();
    WriteKeyWords<Term, kStride>(KeyWords(scratch_.weights), tile.length, lane,
                                 [&](int64_t i, int /*head*/) DEEPPIPE_INLINED {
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
  // also goes into KeyWords.
  HWY_INLINE void SoftmaxBackward(RowSpan tile, int lane, const QueryTerms& terms) const {
    float* scores = scratch_.weights;
    float* gradients = scratch_.d_weights;
    const Vector log_sum = Read(terms.log_sums + lane);
    const Vector mean = Read(terms.means + lane);
    const Vector scale = Splat(head_.scale);
    const Vector to_base_two = Splat(head_.scale * kLog2E);
    WriteKeyWords<Term, kStride>(
        KeyWords(gradients), tile.length, lane, [&](int64_t i, int /*head*/) DEEPPIPE_INLINED {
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
  const LongScratch& scratch_;
  RowSpan rows_;
  int seen_by_all_;
  int keys_;
  Tensor result_;  // The output, or the queries' gradient, as it is summed in fp32.
};

}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
