// The beam search for one sentence. It is given the next tokens' scores, and knows nothing of the
// model.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deeppipe {

struct SearchOptions {
  int beam = 1;               // 1 is greedy.
  double length_penalty = 1;  // A finished sentence scores log-probability / tokens^penalty.
};

// As in fairseq, a sentence is finished when its end is among the beam's best continuations, and
// the search stops once a beam's worth are.
class BeamSearch {
 public:
  struct Hypothesis {
    std::vector<int32_t> tokens;
    double log_prob = 0;
    // Which of the beam's histories in the cache is its own, and which it must first copy. No slot
    // is both copied from and copied to.
    int slot = 0;
    int parent_slot = 0;
  };
  // A hypothesis' next tokens: the end of sentence, and then the best `beam` of the rest.
  struct Choices {
    std::span<const int32_t> tokens;
    std::span<const float> log_probs;
  };

  // `max_tokens` counts the end of sentence.
  BeamSearch(const SearchOptions& options, int max_tokens);

  // Empty once the search is over.
  const std::vector<Hypothesis>& live() const { return live_; }
  // Takes the choices of each live hypothesis.
  void Advance(std::span<const Choices> choices);
  // Without its end of sentence.
  const std::vector<int32_t>& best() const { return best_; }

 private:
  void Finish(const Hypothesis& hypothesis, double log_prob);
  void AssignSlots();

  SearchOptions options_;
  int max_tokens_;
  std::vector<Hypothesis> live_ = {{}};
  int finished_ = 0;
  std::vector<int32_t> best_;
  double best_score_ = 0;
};

}  // namespace deeppipe
