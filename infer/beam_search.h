// The beam search for one sentence. It is given the next tokens' scores, and knows nothing of the
// model.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace deeppipe {

struct SearchOptions {
  int beam = 1;               // 1 is greedy.
  double length_penalty = 1;  // A finished sentence scores log-probability / tokens^penalty.
  // If set, a sentence may end only after a token for which this holds.
  std::function<bool(int32_t)> gives_text;
};

struct Completion {
  std::vector<int32_t> tokens;  // Without the end of sentence.
  bool cut = false;             // The limit ended it, where the model would have gone on.
  bool reached_limit = false;   // The limit ended the search, so a higher one may find a better.
  bool finite = true;           // Whether its probability is a number.
};

// A sentence is finished when its end is among the beam's best continuations. The search stops once
// a beam's worth are, unless one that is unfinished scores better so far than any of them.
class BeamSearch {
 public:
  struct Hypothesis {
    std::vector<int32_t> tokens;
    double log_prob = 0;
    bool has_text = false;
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
  BeamSearch(SearchOptions options, int max_tokens);

  // Empty once the search is over.
  const std::vector<Hypothesis>& live() const { return live_; }
  // Takes the choices of each live hypothesis.
  void Advance(std::span<const Choices> choices);
  const Completion& best() const { return best_; }

 private:
  bool Allows(const Hypothesis& parent, const Choices& choices, int choice) const;
  double Score(double log_prob, size_t tokens) const;
  void Finish(const Hypothesis& hypothesis, double log_prob, bool cut);
  void AssignSlots();

  SearchOptions options_;
  int max_tokens_;
  std::vector<Hypothesis> live_ = {{}};
  int finished_ = 0;
  Completion best_;
  double best_score_ = 0;
};

}  // namespace deeppipe
