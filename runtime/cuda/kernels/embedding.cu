// The embedding look-up, and its gradient without atomics.
#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kBlock) EmbedKernel(EmbedArgs args) {
  const Group group = OwnGroup(args.out);
  if (group.count <= 0) return;
  const int token = args.tokens[group.row];
  Floats values = {};
  if (token != kNoToken) {
    const Floats word = Load<T>(args.table, InRow(group, token));
    values = Load<float>(args.position_table, InRow(group, args.positions[group.row]));
#pragma unroll
    for (int i = 0; i < kGroup; ++i) values.at[i] += args.scale * word.at[i];
    ApplyDropout(args.dropout, group, values);
  }
  Store<float>(args.out, group, values);
}

// The end of sentence has a thousand rows in a large micro-batch, and each costs three loads in
// turn.
constexpr int kRowsInFlight = 8;

// The threads at the first of a token's sorted rows add all of them, so each sum has one writer.
__global__ void __launch_bounds__(kBlock) EmbedBackwardKernel(EmbedBackwardArgs args) {
  const Group group = OwnGroup(args.d_out);
  if (group.count <= 0) return;
  const auto token_at = [&](int place) { return args.tokens[args.rows_by_token[place]]; };
  const int token = token_at(group.row);
  if (token == kNoToken || (group.row > 0 && token_at(group.row - 1) == token)) return;

  Floats sums = Load<float>(args.d_table, InRow(group, token));
  bool more = true;
  for (int place = group.row; more; place += kRowsInFlight) {
    int rows[kRowsInFlight];
    bool own[kRowsInFlight];
    Floats values[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      rows[r] = args.rows_by_token[Min(place + r, args.d_out.rows - 1)];
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      own[r] = args.tokens[rows[r]] == token && place + r < args.d_out.rows;
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      values[r] = Load<float>(args.d_out, {rows[r], group.col, own[r] ? group.count : 0});
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (!own[r]) continue;
      ApplyDropout(args.dropout, InRow(group, rows[r]), values[r]);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sums.at[i] += args.scale * values[r].at[i];
    }
    more = own[kRowsInFlight - 1];
  }
  Store<float>(args.d_table, InRow(group, token), sums);
}

}  // namespace

void Embed(const Queue& queue, const EmbedArgs& args) {
  Launch(queue, IsBf16(args.table) ? EmbedKernel<Bf16> : EmbedKernel<float>, GridOver(args.out),
         args);
}

void EmbedBackward(const Queue& queue, const EmbedBackwardArgs& args) {
  Launch(queue, EmbedBackwardKernel, GridOver(args.d_out), args);
}

}  // namespace deeppipe::cuda
