// Attention for long sequences, in which threads share the blocks of a head's queries.
//
// The keys are read many times, so they are first copied out of their wide rows, which would crowd
// a few sets of the cache.

#include "runtime/arena.h"
#include "runtime/cpu/attention/heads.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention/long.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/attention/long-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

LongScratch ScratchFor(const Head& head, const Share& share) {
  Arena arena(share.scratch);
  return {arena, head.keys.length, head.width};
}

// Calls body(block, piece) for each block of each head in the group that starts with `first_item`.
// The blocks that see the most keys go first, so the threads end together.
template <typename T, typename Body>
void ShareBlocks(const AttentionArgs& args, int first_item, const Share& own, Crew& crew,
                 const Body& body) {
  const int group = args.group();
  const auto blocks =
      static_cast<int>(CeilDiv(Head(args, first_item).queries.length, kTileQueries));
  crew.Divide(own, blocks * group, [&](const Share& share) HWY_ATTR {
    const int piece = share.first;
    const Head head(args, first_item + piece % group);
    const LongScratch scratch = ScratchFor(head, share);
    body(LongBlock<T>(args, head, (blocks - 1 - piece / group) * kTileQueries, scratch), piece);
  });
}

template <typename T>
void ForwardHeadsAs(const AttentionArgs& args, const Share& share, Crew& crew) {
  const int first_item = share.first * args.group();
  const Head head(args, first_item);
  const LongScratch scratch = ScratchFor(head, share);
  const Tensor k = CopyAsWords<T>(head.KeysOf(args.k), scratch.staged_k);
  const Tensor v = PackedColumns<T>(head.KeysOf(args.v), scratch.staged_columns);
  ShareBlocks<T>(args, first_item, share, crew,
                 [&](const LongBlock<T>& block, int /*piece*/) HWY_ATTR { block.Forward(k, v); });
}

template <typename T>
void BackwardHeadsAs(const AttentionBackwardArgs& args, const Share& share, Crew& crew) {
  const int first_item = share.first * args.forward.group();
  const Head head(args.forward, first_item);
  const LongScratch scratch = ScratchFor(head, share);
  const Tensor k = head.KeysOf(args.forward.k);
  const Tensor k_rows = CopyAsWords<T>(k, scratch.staged_k);
  const BackwardKeys keys = {
      .k_rows = k_rows,
      .k_columns =
          kTermsPerWord<TermOf<T>> == 1 ? k_rows : PackedColumns<T>(k, scratch.staged_columns),
      .v_rows = CopyAsWords<T>(head.KeysOf(args.forward.v), scratch.staged_v),
      .dk = Padded(k, scratch.staged_dk),
      .dv = Padded(k, scratch.staged_dv)};
  std::fill_n(scratch.turns, CeilDiv(k.rows, kTileKeys), 0);
  ShareBlocks<T>(args.forward, first_item, share, crew,
                 [&](const LongBlock<T>& block, int piece) HWY_ATTR {
                   block.Backward(args, keys, {scratch.turns, piece});
                 });
  if (args.forward.sliced) return PassOnKeyGradients<T>(args, head, keys);
  CopyBlock(keys.dk, head.KeysOf(args.dk));
  CopyBlock(keys.dv, head.KeysOf(args.dv));
}

void ForwardHeads(const AttentionArgs& args, const Share& share, Crew& crew) {
  (args.q.dtype == DType::kBf16 ? ForwardHeadsAs<Bf16> : ForwardHeadsAs<float>)(args, share, crew);
}

void BackwardHeads(const AttentionBackwardArgs& args, const Share& share, Crew& crew) {
  const bool bf16 = args.dq.dtype == DType::kBf16;
  (bf16 ? BackwardHeadsAs<Bf16> : BackwardHeadsAs<float>)(args, share, crew);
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

int64_t LongScratchBytes(int keys, int width) {
  Arena counter;
  const HWY_NAMESPACE::LongScratch scratch(counter, keys, width);
  return counter.used();
}

void LongForward(const AttentionArgs& args, const Share& share, Crew& crew) {
  HWY_DYNAMIC_DISPATCH(ForwardHeads)(args, share, crew);
}

void LongBackward(const AttentionBackwardArgs& args, const Share& share, Crew& crew) {
  HWY_DYNAMIC_DISPATCH(BackwardHeads)(args, share, crew);
}

}  // namespace deeppipe::cpu
#endif
