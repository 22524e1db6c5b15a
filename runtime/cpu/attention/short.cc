// Attention for sentences and for decoding, in which a thread computes whole heads.

#include "runtime/arena.h"
#include "runtime/cpu/attention/heads.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention/short.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/attention/short-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

// Each sequence has `per_sequence` items.
ShortScratch ScratchFor(const AttentionArgs& args, const Share& share, int per_sequence) {
  int longest = 0;
  for (int i = share.first / per_sequence; i <= (share.last - 1) / per_sequence; ++i) {
    longest = std::max(longest, args.keys[i].length);
  }
  Arena arena(share.scratch);
  return {arena, longest, args.head_width()};
}

// Whether the head goes together with the next one, which the share must have.
bool Pairs(const AttentionArgs& args, const Head& head, int heads_left) {
  return heads_left > 1 && head.index + 1 < args.heads && head.group == 1 &&
         head.width % kLanes == 0 && head.keys.length <= kMostPairedKeys &&
         args.dropout.threshold == 0;
}

// The heads of a group keep `k` and `v` from the first of them, which is `fresh`.
template <typename T, int kHeads>
void ForwardBlocks(const AttentionArgs& args, const Head& head, const ShortScratch& scratch,
                   bool fresh, Tensor& k, Tensor& v) {
  if (fresh) {
    k = RowWords<T>(head.KeysOf(args.k, kHeads), scratch.staged_k);
    v = ColumnWords<T>(head.KeysOf(args.v, kHeads), scratch.staged_columns);
  }
  for (int first = 0; first < head.queries.length; first += kShortQueries) {
    ShortBlock<T, kHeads>(args, head, first, scratch).Forward(k, v);
  }
}

template <typename T>
void ForwardHeadsAs(const AttentionArgs& args, const Share& share) {
  const ShortScratch scratch = ScratchFor(args, share, args.heads);
  Tensor k;
  Tensor v;
  for (int item = share.first; item < share.last; ++item) {
    const Head head(args, item);
    const bool fresh = item == share.first || head.index == head.key_index * head.group;
    if (Pairs(args, head, share.last - item)) {
      ForwardBlocks<T, 2>(args, head, scratch, fresh, k, v);
      ++item;
    } else {
      ForwardBlocks<T, 1>(args, head, scratch, fresh, k, v);
    }
  }
}

// `head` is the first of its group. The last block sees every key, so that head's writes what the
// others add to.
template <typename T, int kHeads>
void BackwardGroup(const AttentionBackwardArgs& args, Head head, const ShortScratch& scratch) {
  const bool accumulates = head.group > 1 || head.queries.length > kShortQueries;
  const Tensor k = head.KeysOf(args.forward.k, kHeads);
  const Tensor dk = head.KeysOf(args.dk, kHeads);
  const Tensor dv = head.KeysOf(args.dv, kHeads);
  const bool sliced = args.forward.sliced;
  const Head first_head = head;
  const BackwardKeys keys = {
      .k_rows = RowWords<T>(k, scratch.staged_k),
      .k_columns = ColumnWords<T>(k, scratch.staged_columns),
      .v_rows = RowWords<T>(head.KeysOf(args.forward.v, kHeads), scratch.staged_v),
      .dk = sliced ? Padded(k, scratch.staged_dk) : Writable(dk, scratch.staged_dk, accumulates),
      .dv = sliced ? Padded(k, scratch.staged_dv) : Writable(dv, scratch.staged_dv, accumulates)};
  const int last = (head.queries.length - 1) / kShortQueries * kShortQueries;
  for (int member = 0; member < head.group; ++member, head.Next()) {
    for (int first = last; first >= 0; first -= kShortQueries) {
      ShortBlock<T, kHeads>(args.forward, head, first, scratch)
          .Backward(args, keys, member > 0 || first != last);
    }
  }
  if (sliced) return PassOnKeyGradients<T>(args, first_head, keys);
  WriteBack(keys.dk, dk);
  WriteBack(keys.dv, dv);
}

template <typename T>
void BackwardHeadsAs(const AttentionBackwardArgs& args, const Share& share) {
  const int group = args.forward.group();
  const ShortScratch scratch = ScratchFor(args.forward, share, args.forward.heads / group);
  for (int item = share.first; item < share.last; ++item) {
    const Head head(args.forward, item * group);
    if (Pairs(args.forward, head, share.last - item)) {
      BackwardGroup<T, 2>(args, head, scratch);
      ++item;
    } else {
      BackwardGroup<T, 1>(args, head, scratch);
    }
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

}  // namespace

int64_t ShortScratchBytes(int keys, int width) {
  Arena counter;
  const HWY_NAMESPACE::ShortScratch scratch(counter, keys, width);
  return counter.used();
}

void ShortForward(const AttentionArgs& args, const Share& share) {
  HWY_DYNAMIC_DISPATCH(ForwardHeads)(args, share);
}

void ShortBackward(const AttentionBackwardArgs& args, const Share& share) {
  HWY_DYNAMIC_DISPATCH(BackwardHeads)(args, share);
}

}  // namespace deeppipe::cpu
#endif
