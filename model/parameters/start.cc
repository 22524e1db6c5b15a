#include "model/parameters/start.h"

#include <algorithm>
#include <cmath>

namespace deeppipe {

// A new model passes its input's embedding on almost unchanged. If the head has the same table,
// that gives the input token a logit of about the root of the width, so the model starts by echoing
// it, and takes hundreds of steps to stop. Alternating signs in the last gain make the terms of
// that logit cancel.
//
// A smaller table behind a larger gain gives logits of the same size, which Adam's steps then
// change sooner.
HeadStart HeadStartOf(const ModelSpec& spec) {
  constexpr double kGain = 2;
  const double usual = 1 / std::sqrt(spec.hidden);
  const ResidualScheme& scheme = spec.scheme(spec.last_stack());
  if (!spec.neutral_start) return {usual, usual};
  // Unscaled embeddings are small. They give no echo unless a norm brings them to the stream's
  // size.
  const bool stays_small =
      !spec.block.scales_embeddings && (scheme.ends_with_norm || !scheme.normalizes);
  if (stays_small) return {usual, usual};
  if (scheme.normalizes) return {usual, usual / kGain, kGain, spec.share_embeddings};
  // Without a gain, only the tables' size can keep the logits small. A shared one starts as large
  // as it can, while the input token gets less probability than all the others together.
  const double echo_logit = std::log(spec.vocabulary) - 1;
  const double small =
      usual * std::sqrt(spec.share_embeddings ? std::min(0.5, echo_logit * usual) : 0.5);
  return {small, small};
}

}  // namespace deeppipe
