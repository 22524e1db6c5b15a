// Gathers the keys and values of a window's slices, from where each slice has kept them.

#include <algorithm>
#include <cstring>

#include "runtime/cpu/kernels.h"

namespace deeppipe::cpu {
namespace {

const std::byte* EarlierRow(const JoinKeysArgs& args, int row) {
  const intptr_t distance =
      args.slots[row / args.slice_rows] - args.slots[args.batch->first_row / args.slice_rows];
  return args.kept.Rows(row % args.slice_rows, 1).data + distance;
}

}  // namespace

void JoinKeys(const JoinKeysArgs& args, ThreadPool& pool) {
  // The rows lie apart, and have left the cache since their slice ran.
  constexpr int kRowsAhead = 16;
  constexpr int kLineBytes = 64;
  const int first_own = args.batch->first_row;
  const int first = args.kept ? args.keys[0].first : first_own;
  const int rows = first_own + args.own.rows - first;
  const int64_t bytes = args.joined.Rows(0, 1).bytes();
  const bool keeps = args.kept && args.kept.data != args.own.data;
  pool.Run(rows, int64_t{rows} * args.joined.cols, [&](const Share& share) {
    for (int row = first + share.first; row < first + share.last; ++row) {
      if (row + kRowsAhead < first_own) {
        const std::byte* later = EarlierRow(args, row + kRowsAhead);
        for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(later + at);
      }
      const bool own = row >= first_own;
      const std::byte* from = own ? args.own.Rows(row - first_own, 1).data : EarlierRow(args, row);
      std::memcpy(args.joined.Rows(row, 1).data, from, bytes);
      if (own && keeps) std::memcpy(args.kept.Rows(row - first_own, 1).data, from, bytes);
    }
  });
}

}  // namespace deeppipe::cpu
