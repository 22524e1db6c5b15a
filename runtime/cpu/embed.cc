// Embedding look-up and its gradient.

#include "runtime/arena.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/embed.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace deeppipe::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
void EmbedRowsAs(const EmbedArgs& args, const Share& share) {
  const int hidden = args.out.cols;
  auto* draws = Arena(share.scratch).Take<uint16_t>(DrawsPerRow(hidden));
  const Drawer drawer(args.dropout);
  const Mask mask(args.dropout, 1);
  const Vector scale = Splat(args.scale);
  for (int row = share.first; row < share.last; ++row) {
    auto* out = args.out.Row<float>(row);
    if (args.tokens[row] == kNoToken) {
      std::fill_n(out, hidden, 0.0F);
      continue;
    }
    const auto* token = args.table.Row<T>(args.tokens[row]);
    const auto* position = args.position_table.Rows(args.positions[row], 1).Row<float>();
    drawer.Draw<1>(row, hidden, draws);
    ForEachVector(hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector added = position != nullptr ? Read(position + i, count) : Zeros();
      const Vector sum = hn::MulAdd(scale, Read(token + i, count), added);
      Write(sum * mask.At(draws + i), out + i, count);
    });
  }
}

void EmbedRows(const EmbedArgs& args, const Share& share) {
  (args.table.dtype == DType::kBf16 ? EmbedRowsAs<Bf16> : EmbedRowsAs<float>)(args, share);
}

// Takes the rows whose token lies in the share, so that each row of the table has one writer.
void EmbedBackwardTokens(const EmbedBackwardArgs& args, const Share& share) {
  const int hidden = args.d_out.cols;
  auto* draws = Arena(share.scratch).Take<uint16_t>(DrawsPerRow(hidden));
  const Drawer drawer(args.dropout);
  const Mask mask(args.dropout, args.scale);
  for (int row = 0; row < args.d_out.rows; ++row) {
    const int32_t token = args.tokens[row];
    if (token < share.first || token >= share.last) continue;
    const auto* d_out = args.d_out.Row<float>(row);
    auto* sum = args.d_table.Row<float>(token);
    drawer.Draw<1>(row, hidden, draws);
    ForEachVector(hidden, [&](int64_t i, auto count) DEEPPIPE_INLINED {
      const Vector term = Read(d_out + i, count);
      Write(hn::MulAdd(term, mask.At(draws + i), Read(sum + i, count)), sum + i, count);
    });
  }
}

}  // namespace
}  // namespace deeppipe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deeppipe::cpu {
namespace {

HWY_EXPORT(EmbedRows);
HWY_EXPORT(EmbedBackwardTokens);

}  // namespace

int64_t EmbedScratchBytes(const Extents& extents) {
  return DrawsPerRow(extents.hidden) * int64_t{sizeof(uint16_t)};
}

void Embed(const EmbedArgs& args, ThreadPool& pool) {
  pool.Run(args.out.rows, args.out.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(EmbedRows)(args, share);
  });
}

void EmbedBackward(const EmbedBackwardArgs& args, ThreadPool& pool) {
  pool.Run(args.d_table.rows, args.d_out.size(), [&](const Share& share) {
    HWY_DYNAMIC_DISPATCH(EmbedBackwardTokens)(args, share);
  });
}

}  // namespace deeppipe::cpu
#endif
