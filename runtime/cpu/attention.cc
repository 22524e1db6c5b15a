// Attention over packed sequences, one head and one block of queries at a time.
//
// Scores are held transposed, a key to a row and a query to a lane, so a softmax needs no sum
// across lanes. A block has at most kQueries queries, which keeps memory linear in the length.

#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/arena.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention.cc"
#include <hwy/foreach_target.h>

// Like the -inl.h files below, this must follow foreach_target.h.
#include <hwy/contrib/math/math-inl.h>

#include "runtime/cpu/blocks-inl.h"
#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/gemm/tile-inl.h"
#include "runtime/cpu/gemm/words-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

constexpr int kQueries = 2 * kLanes;
constexpr int kMostTileRows = kAvx512 ? 8 : kTileRows;
constexpr int64_t kWord = sizeof(float);

// The `staged` arrays stand in for tensors that a tile cannot read or write as they are.
struct Scratch {
  Scratch(Arena& arena, int keys, int width) {
    constexpr int64_t kMostQueries = int64_t{2} * kMaxLanes;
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
  float *weights, *d_weights, *key_words, *mask;  // [keys, kQueries].
  float *staged_columns, *staged_k, *staged_v, *staged_dk, *staged_dv;
  uint16_t* draws;
};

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

// `tensor` as a right factor, whose terms run down its columns.
template <typename T>
HWY_INLINE Tensor ColumnWords(const Tensor& tensor, float* staged) {
  if (IsWholeFloats(tensor)) return tensor;
  const Tensor words = Padded(tensor, staged);
  PackColumns<T>(tensor, staged, words.stride);
  return words;
}

// fp32 is written in whole vectors, so such rows of `to` are padded. Inlined into a loop, these
// short tiles would spend as long on hoisted addresses as on arithmetic.
template <typename Term, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const Factors& factors, const Tensor& to, int first_row,
                               int first_col, bool accumulate) {
  Factors part = factors.FromRow(first_row);
  part.b += first_col;
  Tile<Term, kRows, kVectors> tile;
  tile.Multiply(part);
  const int64_t stride = to.stride;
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

// One head of one sequence.
struct Head {
  Head(const AttentionArgs& args, int item)
      : queries(args.queries[item / args.heads]),
        keys(args.keys[item / args.heads]),
        index(item % args.heads),
        width(args.q.cols / args.heads),
        scale(1 / std::sqrt(static_cast<float>(width))) {}

  Tensor Of(const Tensor& tensor, RowSpan rows) const {
    return tensor.Rows(rows.first, rows.length).Cols(index * width, width);
  }

  RowSpan queries;
  RowSpan keys;
  int index;
  int width;
  float scale;
};

// What the blocks of a head share in the backward pass.
struct BackwardKeys {
  Tensor k_rows;
  Tensor k_columns;
  Tensor v_rows;
  Tensor dk;
  Tensor dv;
};

// Up to kQueries queries of a head, and the keys that any of them sees.
template <typename T>
class Block {
  using Term = TermOf<T>;

 public:
  Block(const AttentionArgs& args, const Head& head, int first, const Scratch& scratch)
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

  // Fills a vector of queries in `key_words` with weight(i), for each key's index i in turn.
  template <typename Weight>
  HWY_INLINE void WriteKeyWords(int lane, const Weight& weight) const {
    const int64_t end = int64_t{keys_} * kQueries;
    float* to = scratch_.key_words + lane;
    int64_t i = lane;
    if constexpr (kTermsPerWord<Term> == 1) {
      for (; i < end; i += kQueries, to += kQueries) Write(weight(i), to);
    } else {
      for (; i + kQueries < end; i += 2 * int64_t{kQueries}, to += kQueries) {
        const Vector first = weight(i);
        Write(RoundToWords(first, weight(i + kQueries)), to);
      }
      if (i < end) Write(RoundToWords(weight(i), Zeros()), to);
    }
  }

  // Replaces the vector at index i by terms, which fill its row from the start. So a row's vectors
  // must go in order.
  static HWY_INLINE void KeepTerms(Vector values, float* array, int64_t i, int lane) {
    Write(values, reinterpret_cast<Term*>(array + i - lane) + lane);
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
    WriteKeyWords(
        lane, [&](int64_t i) DEEPPIPE_INLINED { return dropped(Read(scores + i) * inverse, i); });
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
    WriteKeyWords(lane, [&](int64_t i) DEEPPIPE_INLINED {
      const Vector weight = Read(scores + i);
      const Vector gradient = weight * scale * (dropped(Read(gradients + i), i) - mean);
      KeepTerms(dropped(weight, i), scores, i, lane);
      KeepTerms(gradient, gradients, i, lane);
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
  const Scratch& scratch_;
  RowSpan rows_;
  int seen_by_all_;
  int keys_;
};

Scratch ScratchFor(const AttentionArgs& args, const Share& share) {
  int longest = 0;
  for (int i = share.first / args.heads; i <= (share.last - 1) / args.heads; ++i) {
    longest = std::max(longest, args.keys[i].length);
  }
  Arena arena(share.scratch);
  return {arena, longest, args.q.cols / args.heads};
}

template <typename T>
void ForwardHeadsAs(const AttentionArgs& args, const Share& share) {
  const Scratch scratch = ScratchFor(args, share);
  for (int item = share.first; item < share.last; ++item) {
    const Head head(args, item);
    const Tensor k = RowWords<T>(head.Of(args.k, head.keys), scratch.staged_k);
    const Tensor v = ColumnWords<T>(head.Of(args.v, head.keys), scratch.staged_columns);
    for (int first = 0; first < head.queries.length; first += kQueries) {
      Block<T>(args, head, first, scratch).Forward(k, v);
    }
  }
}

template <typename T>
void BackwardHeadsAs(const AttentionBackwardArgs& args, const Share& share) {
  const Scratch scratch = ScratchFor(args.forward, share);
  for (int item = share.first; item < share.last; ++item) {
    const Head head(args.forward, item);
    // The last block sees every key, so it goes first and writes what the others add to.
    const int last = (head.queries.length - 1) / kQueries * kQueries;
    const Tensor k = head.Of(args.forward.k, head.keys);
    const Tensor dk = head.Of(args.dk, head.keys);
    const Tensor dv = head.Of(args.dv, head.keys);
    const BackwardKeys keys = {
        .k_rows = RowWords<T>(k, scratch.staged_k),
        .k_columns = ColumnWords<T>(k, scratch.staged_columns),
        .v_rows = RowWords<T>(head.Of(args.forward.v, head.keys), scratch.staged_v),
        .dk = Writable(dk, scratch.staged_dk, last > 0),
        .dv = Writable(dv, scratch.staged_dv, last > 0)};
    for (int first = last; first >= 0; first -= kQueries) {
      Block<T>(args.forward, head, first, scratch).Backward(args, keys, first != last);
    }
    WriteBack(keys.dk, dk);
    WriteBack(keys.dv, dv);
  }
}

void ForwardHeads(const AttentionArgs& args, const Share& share) {
  (args.q.dtype == DType::kBf16 ? ForwardHeadsAs<Bf16> : ForwardHeadsAs<float>)(args, share);
}

void BackwardHeads(const AttentionBackwardArgs& args, const Share& share) {
  (args.dq.dtype == DType::kBf16 ? BackwardHeadsAs<Bf16> : BackwardHeadsAs<float>)(args, share);
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(ForwardHeads);
HWY_EXPORT(BackwardHeads);

// Clears the rows after the last span.
void ClearPadding(const Tensor& tensor, const RowSpan* spans, int count) {
  const int used = count == 0 ? 0 : spans[count - 1].first + spans[count - 1].length;
  for (int row = used; row < tensor.rows; ++row) {
    std::memset(tensor.Rows(row, 1).data, 0, tensor.cols * SizeOf(tensor.dtype));
  }
}

}  // namespace

int64_t AttentionScratchBytes(const Extents& extents) {
  Arena counter;
  const HWY_NAMESPACE::Scratch scratch(counter, extents.rows,
                                       extents.hidden / std::max(extents.heads, 1));
  return counter.used();
}

void Attention(const AttentionArgs& args, ThreadPool& pool) {
  const int sequences = args.batch->sequences;
  pool.Run(sequences * args.heads, args.q.size() + args.k.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(ForwardHeads)(args, share);
  });
  ClearPadding(args.out, args.queries, sequences);
  ClearPadding(args.log_sum, args.queries, sequences);
}

void AttentionBackward(const AttentionBackwardArgs& args, ThreadPool& pool) {
  const AttentionArgs& forward = args.forward;
  const int sequences = forward.batch->sequences;
  pool.Run(sequences * forward.heads, forward.q.size() + forward.k.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(BackwardHeads)(args, share);
  });
  ClearPadding(args.dq, forward.queries, sequences);
  ClearPadding(args.dk, forward.keys, sequences);
  ClearPadding(args.dv, forward.keys, sequences);
  AddRows(args.dq, args.dq_bias, pool);
  AddRows(args.dk, args.dk_bias, pool);
  AddRows(args.dv, args.dv_bias, pool);
}

}  // namespace deeppipe::cpu
#endif
