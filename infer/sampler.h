// Draws next tokens at random from a head whose slices may lie on different ranks.
//
// No rank sees all the logits, and none are sorted. Each slice draws one of its tokens, and one of
// those is drawn by the slices' weights. If the tokens that are likelier than it already hold
// `top_p`, the draw is repeated among them alone. They include the whole nucleus, so the first draw
// that falls inside it has the right distribution.
#pragma once

#include <array>
#include <limits>

#include "infer/next_tokens.h"
#include "runtime/backend.h"

namespace deeppipe {

class Sampler final : public NextTokens {
 public:
  Sampler(OwnHead head, Sampling sampling, Backend& backend);

  std::span<const SliceChoices> destinations() const override { return destinations_; }
  void Download(int /*rows*/) override {}
  std::vector<BeamSearch::Choices> Choose(World& world, std::span<const Asker> askers) override;

 private:
  static constexpr float kNothing = -std::numeric_limits<float>::infinity();

  // What a slice says about a row, in one round.
  struct Offer {
    double log_weight = kNothing;  // Of its tokens that are still in the draw, at the temperature.
    double log_sum = kNothing;     // Of all its tokens, at a temperature of 1. Only in round 0.
    float eos_logit = kNothing;
    float logit = kNothing;
    int32_t token = 0;
    int32_t slice = 0;
  };
  // A row's draw so far.
  struct Draw {
    Asker asker;
    Offer whole;  // The first round's sums over the slices.
    std::array<int32_t, 2> tokens = {};
    float logit = kNothing;
    std::array<float, 2> log_probs = {};
  };

  Offer MakeOffer(int slice, const Draw& draw, int round);
  // Returns whether the draw is over.
  bool Consider(std::span<const Offer> by_slice, int round, Draw& draw) const;

  OwnHead head_;
  Sampling sampling_;
  std::vector<Buffer> logits_;
  std::vector<SliceChoices> destinations_;
  std::vector<double> running_sums_;
  std::vector<Draw> draws_;
};

}  // namespace deeppipe
