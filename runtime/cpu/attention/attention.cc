// Attention over packed sequences. It chooses a kernel for each, and divides them among threads.

#include <algorithm>
#include <cstring>
#include <span>

#include "runtime/cpu/attention/heads.h"
#include "runtime/cpu/kernels.h"

namespace deeppipe::cpu {
namespace {

constexpr int kMostShortQueries = 96;

int KeyHeads(const AttentionArgs& args) { return args.heads / args.group(); }

bool IsLong(const AttentionArgs& args, RowSpan queries) {
  return queries.length > kMostShortQueries && args.dropout.threshold == 0;
}

bool AnyIsLong(const AttentionArgs& args) {
  return std::ranges::any_of(std::span(args.queries, args.batch->sequences),
                             [&](RowSpan queries) { return IsLong(args, queries); });
}

// The share's items are heads of queries.
void ForwardWithoutCrew(const AttentionArgs& args, const Share& share) {
  const auto is_single = [&](int item) {
    return args.queries[item / args.heads].length == 1 && args.dropout.threshold == 0;
  };
  const auto end_of_sequence = [&](int item) {
    return std::min(share.last, (item / args.heads + 1) * args.heads);
  };
  for (Share part = share; part.first < share.last; part.first = part.last) {
    part.last = end_of_sequence(part.first);
    if (is_single(part.first)) {
      SingleForward(args, part);
      continue;
    }
    while (part.last < share.last && !is_single(part.last)) part.last = end_of_sequence(part.last);
    ShortForward(args, part);
  }
}

// Runs one of the two tasks on each head of keys.
void ShareKeyHeads(const AttentionArgs& args, Crew& crew, ThreadPool::Task short_head,
                   ThreadPool::Task long_head) {
  crew.Run(args.batch->sequences * KeyHeads(args), [&](const Share& share) {
    (IsLong(args, args.queries[share.first / KeyHeads(args)]) ? long_head : short_head)(share);
  });
}

// Clears the rows after the last span.
void ClearPadding(const Tensor& tensor, const RowSpan* spans, int count) {
  const int used = count == 0 ? 0 : spans[count - 1].first + spans[count - 1].length;
  for (int row = used; row < tensor.rows; ++row) {
    std::memset(tensor.Rows(row, 1).data, 0, tensor.cols * SizeOf(tensor.dtype));
  }
}

}  // namespace

int64_t AttentionScratchBytes(const Extents& extents) {
  const int width = extents.head_width;
  const int keys = extents.key_rows();
  return std::max(ShortScratchBytes(keys, width), LongScratchBytes(keys, width));
}

void Attention(const AttentionArgs& args, Crew& crew) {
  const int sequences = args.batch->sequences;
  if (AnyIsLong(args)) {
    const auto short_head = [&](Share share) {
      share.first *= args.group();
      share.last *= args.group();
      ForwardWithoutCrew(args, share);
    };
    ShareKeyHeads(args, crew, short_head,
                  [&](const Share& share) { LongForward(args, share, crew); });
  } else {
    crew.pool().Run(sequences * args.heads, args.q.size() + args.k.size(),
                    [&](const Share& share) { ForwardWithoutCrew(args, share); });
  }
  ClearPadding(args.out, args.queries, sequences);
  ClearPadding(args.log_sum, args.queries, sequences);
}

void AttentionBackward(const AttentionBackwardArgs& args, Crew& crew) {
  const AttentionArgs& forward = args.forward;
  const int sequences = forward.batch->sequences;
  ThreadPool& pool = crew.pool();
  const auto short_heads = [&](const Share& share) { ShortBackward(args, share); };
  if (AnyIsLong(forward)) {
    ShareKeyHeads(forward, crew, short_heads,
                  [&](const Share& share) { LongBackward(args, share, crew); });
  } else {
    pool.Run(sequences * KeyHeads(forward), forward.q.size() + forward.k.size(), short_heads);
  }
  ClearPadding(args.dq, forward.queries, sequences);
  const RowSpan* own_keys = forward.sliced ? forward.queries : forward.keys;
  ClearPadding(args.dk, own_keys, sequences);
  ClearPadding(args.dv, own_keys, sequences);
  AddRows(args.dq, args.dq_bias, pool);
  AddRows(args.dk, args.dk_bias, pool);
  AddRows(args.dv, args.dv_bias, pool);
}

}  // namespace deeppipe::cpu
