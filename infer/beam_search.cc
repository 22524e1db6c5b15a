#include "infer/beam_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace deeppipe {
namespace {

struct Candidate {
  double log_prob = 0;
  int parent = 0;
  int choice = 0;
};

}  // namespace

BeamSearch::BeamSearch(SearchOptions options, int max_tokens)
    : options_(std::move(options)), max_tokens_(max_tokens) {}

double BeamSearch::Score(double log_prob, size_t tokens) const {
  return log_prob / std::pow(tokens, options_.length_penalty);
}

void BeamSearch::Finish(const Hypothesis& hypothesis, double log_prob, bool cut,
                        std::optional<int32_t> end) {
  const double score = Score(log_prob, hypothesis.tokens.size() + 1);
  std::vector<Completion>& best = result_.best;
  best.insert(std::ranges::upper_bound(best, score, std::greater(), &Completion::score),
              {hypothesis.tokens, score, cut, end});
  if (std::ssize(best) > options_.keep) best.pop_back();
  ++finished_;
}

// A parent's first child takes over its slot, and the others take those of childless hypotheses.
void BeamSearch::AssignSlots() {
  std::vector<char> taken(options_.beam);
  for (Hypothesis& child : live_) {
    child.slot = std::exchange(taken[child.parent_slot], 1) != 0 ? -1 : child.parent_slot;
  }
  int free = 0;
  for (Hypothesis& child : live_) {
    if (child.slot >= 0) continue;
    while (taken[free] != 0) ++free;
    child.slot = free++;
  }
}

// A sentence may start with a lone space, but must then get some text if any is on offer.
bool BeamSearch::Allows(const Hypothesis& parent, const Choices& choices, int choice) const {
  if (choices.drawn) return choice == choices.drawn;
  if (MayEnd(parent)) return true;
  if (choice == 0) return false;
  return parent.tokens.empty() || options_.gives_text(choices.tokens[choice]) ||
         std::ranges::none_of(choices.tokens.subspan(1), options_.gives_text);
}

bool BeamSearch::Ends(const Choices& choices, int choice) const {
  return options_.ends ? std::ranges::count(*options_.ends, choices.tokens[choice]) > 0
                       : choice == 0;
}

void BeamSearch::Advance(std::span<const Choices> choices) {
  const bool must_end = std::ssize(live_.front().tokens) + 1 >= max_tokens_;
  std::vector<Candidate> candidates;
  for (int parent = 0; parent < std::ssize(live_); ++parent) {
    for (int choice = 0; choice < (must_end ? 1 : std::ssize(choices[parent].tokens)); ++choice) {
      if (!must_end && !Allows(live_[parent], choices[parent], choice)) continue;
      const double sum = live_[parent].log_prob + choices[parent].log_probs[choice];
      candidates.push_back(
          {std::isnan(sum) ? -std::numeric_limits<double>::infinity() : sum, parent, choice});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::log_prob);

  std::vector<Hypothesis> next;
  double best_cut = -std::numeric_limits<double>::infinity();  // Its score, had it gone on.
  for (int rank = 0; rank < std::ssize(candidates) && std::ssize(next) < options_.beam; ++rank) {
    const Candidate& candidate = candidates[rank];
    const Hypothesis& parent = live_[candidate.parent];
    const Choices& own = choices[candidate.parent];
    const int32_t token = own.tokens[candidate.choice];
    if (must_end || Ends(own, candidate.choice)) {
      const int wanted = own.drawn.value_or(own.log_probs[0] < own.log_probs[1] ? 1 : 0);
      const bool cut = must_end && !Ends(own, wanted);
      if (cut) {
        const double log_prob = parent.log_prob + own.log_probs[wanted];
        best_cut = std::max(best_cut, Score(log_prob, parent.tokens.size() + 1));
      }
      if (rank < options_.beam)
        Finish(parent, candidate.log_prob, cut, must_end ? std::nullopt : std::optional(token));
      continue;
    }
    next.push_back(
        {.tokens = parent.tokens,
         .log_prob = candidate.log_prob,
         .has_text = parent.has_text || !options_.gives_text || options_.gives_text(token),
         .parent_slot = parent.slot});
    next.back().tokens.push_back(token);
  }
  result_.reached_limit = must_end;
  if (must_end && best_cut > result_.best.front().score) result_.best.front().cut = true;
  if (finished_ >= options_.beam && !next.empty() &&
      Score(next[0].log_prob, next[0].tokens.size()) <= result_.best.front().score) {
    next.clear();
  }
  live_ = std::move(next);
  AssignSlots();
}

}  // namespace deeppipe
