// The arithmetic on one row's LogitSums, which both back ends share.
#pragma once

#include <cmath>

#include "runtime/host_device.h"
#include "runtime/operations.h"

namespace deeppipe {

template <typename T>
DEEPPIPE_HOST_DEVICE inline T& RowAs(const Tensor& floats, int row) {
  return *reinterpret_cast<T*>(floats.data + kFloatBytes * floats.stride * row);
}

// `slice` has the sums of one slice alone, with a target's logit of 0 if the target is elsewhere.
DEEPPIPE_HOST_DEVICE inline void TakeIn(const ExponentiateArgs& args, int row,
                                        const LogitSums& slice) {
  auto& sums = RowAs<LogitSums>(args.sums, row);
  if (args.first_token == 0) {
    sums = slice;
    return;
  }
  const float largest = fmaxf(sums.largest, slice.largest);
  sums = {largest,
          sums.exponentials * expf(sums.largest - largest) +
              slice.exponentials * expf(slice.largest - largest),
          sums.logits + slice.logits, sums.target + slice.target};
}

DEEPPIPE_HOST_DEVICE inline void WriteLosses(const CrossEntropyArgs& args, int row) {
  float* losses = &RowAs<float>(args.losses, row);
  losses[0] = losses[1] = 0;
  if (args.targets[row] == kNoToken) return;
  const LogitSums sums = RowAs<LogitSums>(args.sums, row);
  const float log_sum = logf(sums.exponentials);
  const float nll = log_sum + (sums.largest - sums.target);
  const float uniform =
      log_sum + (sums.largest - sums.logits / static_cast<float>(args.vocabulary));
  losses[0] = args.smoothing > 0 ? (1 - args.smoothing) * nll + args.smoothing * uniform : nll;
  losses[1] = nll;
}

// The columns of `d_logits` that are not padding.
DEEPPIPE_HOST_DEVICE inline int TokensOfGradient(const CrossEntropyArgs& args) {
  const int left = args.vocabulary - args.first_token;
  return left < args.d_logits.cols ? left : args.d_logits.cols;
}

// A logit's gradient is slope * exponential + offset. The target's is a small difference, which a
// rounded exponential would spoil, so it comes from the sums.
struct LogitGradient {
  float slope;
  float offset;
  float of_target;
};

DEEPPIPE_HOST_DEVICE inline LogitGradient LogitGradientOf(const CrossEntropyArgs& args, int row) {
  const LogitSums sums = RowAs<LogitSums>(args.sums, row);
  const float scale = args.batch->loss_scale;
  const float spread = args.smoothing / static_cast<float>(args.vocabulary);
  const float target = expf(sums.target - sums.largest) / sums.exponentials;
  return {scale * expf(RowAs<float>(args.shifts, row) - sums.largest) / sums.exponentials,
          -scale * spread, scale * (target - (1 - args.smoothing) - spread)};
}

}  // namespace deeppipe
