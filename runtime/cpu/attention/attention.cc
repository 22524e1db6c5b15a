// Attention over packed sequences, one head and one block of queries at a time.
//
// Scores are held transposed, a key to a row and a query to a lane, so a softmax needs no sum
// across lanes. A block has a fixed number of queries, which keeps memory linear in the length.

#include <cstring>

#include "runtime/arena.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention/attention.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/attention/long-inl.h"
#include "runtime/cpu/attention/short-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// Each sequence has `per_sequence` items.
Scratch ScratchFor(const AttentionArgs& args, const Share& share, int per_sequence) {
  int longest = 0;
  for (int i = share.first / per_sequence; i <= (share.last - 1) / per_sequence; ++i) {
    longest = std::max(longest, args.keys[i].length);
  }
  Arena arena(share.scratch);
  return {arena, longest, args.head_width()};
}

bool IsLong(const AttentionArgs& args, const Head& head) {
  return head.queries.length > kTileKeys && args.dropout.threshold == 0;
}

// A long sequence's keys are read many times, so they are copied out of their wide rows, which
// would crowd a few sets of the cache.
template <typename T>
Tensor KeyRows(const Tensor& tensor, bool is_long, float* staged) {
  return is_long ? CopyAsWords<T>(tensor, staged) : RowWords<T>(tensor, staged);
}
template <typename T>
Tensor KeyColumns(const Tensor& tensor, bool is_long, float* staged) {
  return is_long ? PackedColumns<T>(tensor, staged) : ColumnWords<T>(tensor, staged);
}

template <typename Block>
void ForwardBlocks(const AttentionArgs& args, const Head& head, const Scratch& scratch,
                   const Tensor& k, const Tensor& v) {
  for (int first = 0; first < head.queries.length; first += Block::kQueries) {
    Block(args, head, first, scratch).Forward(k, v);
  }
}

template <typename T>
void ForwardHeadsAs(const AttentionArgs& args, const Share& share) {
  const Scratch scratch = ScratchFor(args, share, args.heads);
  Tensor k;
  Tensor v;
  for (int item = share.first; item < share.last; ++item) {
    const Head head(args, item);
    const bool is_long = IsLong(args, head);
    if (item == share.first || item % args.group() == 0) {
      k = KeyRows<T>(head.KeysOf(args.k), is_long, scratch.staged_k);
      v = KeyColumns<T>(head.KeysOf(args.v), is_long, scratch.staged_columns);
    }
    (is_long ? ForwardBlocks<LongBlock<T>> : ForwardBlocks<ShortBlock<T>>)(args, head, scratch, k,
                                                                           v);
  }
}

// The last block sees every key, so that of a group's first head writes what the others add to.
template <typename Block>
void BackwardBlocks(const AttentionBackwardArgs& args, int first_item, const Scratch& scratch,
                    const BackwardKeys& keys) {
  for (int item = first_item; item < first_item + args.forward.group(); ++item) {
    const Head head(args.forward, item);
    const int last = (head.queries.length - 1) / Block::kQueries * Block::kQueries;
    for (int first = last; first >= 0; first -= Block::kQueries) {
      Block(args.forward, head, first, scratch)
          .Backward(args, keys, item != first_item || first != last);
    }
  }
}

// An item is a head of keys, with its group of query heads.
template <typename T>
void BackwardHeadsAs(const AttentionBackwardArgs& args, const Share& share) {
  const int group = args.forward.group();
  const Scratch scratch = ScratchFor(args.forward, share, args.forward.heads / group);
  for (int item = share.first * group; item < share.last * group; item += group) {
    const Head head(args.forward, item);
    const bool is_long = IsLong(args.forward, head);
    const bool accumulates = group > 1 || head.queries.length > ShortBlock<T>::kQueries;
    const auto sums = [&](const Tensor& gradient, float* staged) DEEPPIPE_INLINED {
      return is_long ? Padded(gradient, staged) : Writable(gradient, staged, accumulates);
    };
    const Tensor k = head.KeysOf(args.forward.k);
    const Tensor dk = head.KeysOf(args.dk);
    const Tensor dv = head.KeysOf(args.dv);
    const BackwardKeys keys = {
        .k_rows = KeyRows<T>(k, is_long, scratch.staged_k),
        .k_columns = KeyColumns<T>(k, is_long, scratch.staged_columns),
        .v_rows = KeyRows<T>(head.KeysOf(args.forward.v), is_long, scratch.staged_v),
        .dk = sums(dk, scratch.staged_dk),
        .dv = sums(dv, scratch.staged_dv)};
    (is_long ? BackwardBlocks<LongBlock<T>> : BackwardBlocks<ShortBlock<T>>)(args, item, scratch,
                                                                             keys);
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
  pool.Run(sequences * forward.heads / forward.group(), forward.q.size() + forward.k.size(),
           [&](const Share& share) {
             HWY_DYNAMIC_DISPATCH(BackwardHeads)
             (args, share);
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
