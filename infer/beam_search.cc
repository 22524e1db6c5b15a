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

BeamSearch::BeamSearch(const SearchOptions& options, int max_tokens)
    : options_(options), max_tokens_(max_tokens) {}

void BeamSearch::Finish(const Hypothesis& hypothesis, double log_prob) {
  const double score = log_prob / std::pow(hypothesis.tokens.size() + 1, options_.length_penalty);
  if (finished_++ > 0 && score <= best_score_) return;
  best_score_ = score;
  best_ = hypothesis.tokens;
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

void BeamSearch::Advance(std::span<const Choices> choices) {
  const bool must_end = std::ssize(live_.front().tokens) + 1 >= max_tokens_;
  std::vector<Candidate> candidates;
  for (int parent = 0; parent < std::ssize(live_); ++parent) {
    for (int choice = 0; choice < (must_end ? 1 : std::ssize(choices[parent].tokens)); ++choice) {
      const double sum = live_[parent].log_prob + choices[parent].log_probs[choice];
      candidates.push_back(
          {std::isnan(sum) ? -std::numeric_limits<double>::infinity() : sum, parent, choice});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::log_prob);

  std::vector<Hypothesis> next;
  for (int rank = 0; rank < std::ssize(candidates) && std::ssize(next) < options_.beam; ++rank) {
    const Candidate& candidate = candidates[rank];
    const Hypothesis& parent = live_[candidate.parent];
    if (candidate.choice == 0) {
      if (rank < options_.beam) Finish(parent, candidate.log_prob);
      continue;
    }
    next.push_back(
        {.tokens = parent.tokens, .log_prob = candidate.log_prob, .parent_slot = parent.slot});
    next.back().tokens.push_back(choices[candidate.parent].tokens[candidate.choice]);
  }
  if (finished_ >= options_.beam) next.clear();
  live_ = std::move(next);
  AssignSlots();
}

}  // namespace deeppipe
