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

template <typename T>
void ForwardHeadsAs(const AttentionArgs& args, const Share& share) {
  const ShortScratch scratch = ScratchFor(args, share, args.heads);
  Tensor k;
  Tensor v;
  for (int item = share.first; item < share.last; ++item) {
    const Head head(args, item);
    if (item == share.first || item % args.group() == 0) {
      k = RowWords<T>(head.KeysOf(args.k), scratch.staged_k);
      v = ColumnWords<T>(head.KeysOf(args.v), scratch.staged_columns);
    }
    for (int first = 0; first < head.queries.length; first += ShortBlock<T>::kQueries) {
      ShortBlock<T>(args, head, first, scratch).Forward(k, v);
    }
  }
}

// The last block sees every key, so that of a group's first head writes what the others add to.
template <typename T>
void BackwardGroup(const AttentionBackwardArgs& args, int first_item, const ShortScratch& scratch,
                   const BackwardKeys& keys) {
  constexpr int kQueries = ShortBlock<T>::kQueries;
  for (int item = first_item; item < first_item + args.forward.group(); ++item) {
    const Head head(args.forward, item);
    const int last = (head.queries.length - 1) / kQueries * kQueries;
    for (int first = last; first >= 0; first -= kQueries) {
      ShortBlock<T>(args.forward, head, first, scratch)
          .Backward(args, keys, item != first_item || first != last);
    }
  }
}

template <typename T>
void BackwardHeadsAs(const AttentionBackwardArgs& args, const Share& share) {
  const int group = args.forward.group();
  const ShortScratch scratch = ScratchFor(args.forward, share, args.forward.heads / group);
  for (int item = share.first * group; item < share.last * group; item += group) {
    const Head head(args.forward, item);
    const bool accumulates = group > 1 || head.queries.length > ShortBlock<T>::kQueries;
    const Tensor k = head.KeysOf(args.forward.k);
    const Tensor dk = head.KeysOf(args.dk);
    const Tensor dv = head.KeysOf(args.dv);
    const BackwardKeys keys = {.k_rows = RowWords<T>(k, scratch.staged_k),
                               .k_columns = ColumnWords<T>(k, scratch.staged_columns),
                               .v_rows = RowWords<T>(head.KeysOf(args.forward.v), scratch.staged_v),
                               .dk = Writable(dk, scratch.staged_dk, accumulates),
                               .dv = Writable(dv, scratch.staged_dv, accumulates)};
    BackwardGroup<T>(args, item, scratch, keys);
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
