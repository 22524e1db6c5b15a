#include "infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "data/batching/shuffle.h"

namespace deeppipe {
namespace {

// In [0, 1). `place` is a slice, or -1 for the choice among the slices.
double Uniform(uint64_t key, int round, int place) {
  return static_cast<double>(MixWords(MixWords(key, round), place) >> 11) * 0x1p-53;
}

double AddLogs(double a, double b) {
  if (std::isinf(a) || std::isinf(b)) return a < b ? b : a;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

double LogSum(std::span<const float> logits) {
  const float largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

}  // namespace

Sampler::Sampler(OwnHead head, Sampling sampling, Backend& backend)
    : head_(std::move(head)), sampling_(sampling), destinations_(head_.spec.slices()) {
  for (const int slice : head_.slices) {
    Tensor& logits = destinations_[slice].host_logits;
    logits = Tensor::Dense(nullptr, DType::kF32, head_.spec.capacity,
                           ModelSpec::PaddedTokens(head_.spec.Slice(slice)));
    logits_.push_back(backend.AllocateHost(logits.bytes(), "the logits to sample from"));
    logits.data = logits_.back().data();
  }
}

Sampler::Offer Sampler::MakeOffer(int slice, const Draw& draw, int round) {
  const Range tokens = head_.spec.Slice(slice);
  const std::span logits(destinations_[slice].host_logits.Row<float>(draw.asker.row), tokens.count);
  Offer offer = {.slice = slice};
  if (round == 0) offer.log_sum = LogSum(logits);
  if (round == 0 && tokens.Contains(head_.eos)) {
    offer.eos_logit = logits[head_.eos - tokens.first];
    if (!draw.asker.may_end) logits[head_.eos - tokens.first] = kNothing;
  }
  const double largest = std::ranges::max(logits);
  double sum = 0;
  running_sums_.clear();
  for (const float logit : logits) {
    if (logit > draw.logit) {
      sum += std::exp(static_cast<float>((logit - largest) / sampling_.temperature));
    }
    running_sums_.push_back(sum);
  }
  const auto drawn =
      std::ranges::upper_bound(running_sums_, sum * Uniform(draw.asker.key, round, slice)) -
      running_sums_.begin();
  if (drawn == tokens.count) return offer;
  offer.log_weight = largest / sampling_.temperature + std::log(sum);
  offer.logit = logits[drawn];
  offer.token = tokens.first + static_cast<int32_t>(drawn);
  return offer;
}

bool Sampler::Consider(std::span<const Offer> by_slice, int round, Draw& draw) const {
  Offer total;
  for (const Offer& offer : by_slice) {
    total.log_weight = AddLogs(total.log_weight, offer.log_weight);
    total.log_sum = AddLogs(offer.log_sum, total.log_sum);
    total.eos_logit = std::max(total.eos_logit, offer.eos_logit);
  }
  if (round == 0) draw.whole = total;
  const bool outside = std::exp(total.log_weight - draw.whole.log_weight) >= sampling_.top_p;
  if (!outside) return true;
  double left = Uniform(draw.asker.key, round, -1);
  for (const Offer& offer : by_slice) {
    if (left < 0 || offer.log_weight == kNothing) continue;
    left -= std::exp(offer.log_weight - total.log_weight);
    draw.tokens[1] = offer.token;
    draw.logit = offer.logit;
  }
  return sampling_.top_p == 1;
}

std::vector<BeamSearch::Choices> Sampler::Choose(World& world, std::span<const Asker> askers) {
  draws_.clear();
  for (const Asker& asker : askers) draws_.push_back({asker, {}, {head_.eos, head_.eos}});
  std::vector<Draw*> open;
  for (Draw& draw : draws_) open.push_back(&draw);
  const size_t slices = destinations_.size();
  for (int round = 0; !open.empty(); ++round) {
    std::string own;
    for (const int slice : head_.slices) {
      for (const Draw* draw : open) {
        const Offer offer = MakeOffer(slice, *draw, round);
        own.append(reinterpret_cast<const char*>(&offer), sizeof(offer));
      }
    }
    std::vector<Offer> offers(open.size() * slices);
    for (const std::string& message : world.AllGather(own, "the next tokens")) {
      for (size_t i = 0; i < message.size() / sizeof(Offer); ++i) {
        Offer offer;
        std::memcpy(&offer, &message[i * sizeof(Offer)], sizeof(Offer));
        offers[i % open.size() * slices + offer.slice] = offer;
      }
    }
    std::vector<Draw*> again;
    for (size_t i = 0; i < open.size(); ++i) {
      if (!Consider({&offers[i * slices], slices}, round, *open[i])) again.push_back(open[i]);
    }
    open = std::move(again);
  }
  std::vector<BeamSearch::Choices> choices;
  for (Draw& draw : draws_) {
    draw.log_probs = {static_cast<float>(draw.whole.eos_logit - draw.whole.log_sum),
                      static_cast<float>(draw.logit - draw.whole.log_sum)};
    choices.push_back({draw.tokens, draw.log_probs, draw.tokens[1] == head_.eos ? 0 : 1});
  }
  return choices;
}

}  // namespace deeppipe
