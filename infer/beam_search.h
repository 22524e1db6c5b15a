// The beam search for one sentence. It is given the next tokens' scores, and knows nothing of the
// model.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace deeppipe {

// Each token is drawn from the fewest likeliest ones that together have the probability `top_p`.
struct Sampling {
  double temperature = 1;
  double top_p = 1;
};

struct SearchOptions {
  int beam = 1;               // 1 is greedy.
  double length_penalty = 1;  // A finished sentence scores log-probability / tokens^penalty.
  // If set, a sentence may end only after a token for which this holds.
  std::function<bool(int32_t)> gives_text;
  int keep = 1;                      // How many of the best sentences. It is at most `beam`.
  std::optional<Sampling> sampling;  // It needs a beam of 1.
  // If set, these tokens end a sentence, and the end of sentence does so only if it is among them.
  std::optional<std::vector<int32_t>> ends;
};

struct Completion {
  std::vector<int32_t> tokens;  // Without the end of sentence.
  double score = 0;
  // The limit ended it where the model would have gone on, or so ended one that was beating it.
  bool cut = false;
  std::optional<int32_t> end;  // The token that ended it, unless the limit did.
};

struct SearchResult {
  std::vector<Completion> best;  // In falling order of score.
  bool reached_limit = false;    // The limit ended the search, so a higher one may find a better.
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
    std::optional<int> drawn;  // The choice that must be taken, in sampling.
  };

  // `max_tokens` counts the end of sentence.
  BeamSearch(SearchOptions options, int max_tokens);

  // Empty once the search is over.
  const std::vector<Hypothesis>& live() const { return live_; }
  bool MayEnd(const Hypothesis& hypothesis) const {
    return !options_.gives_text || hypothesis.has_text;
  }
  // Takes the choices of each live hypothesis.
  void Advance(std::span<const Choices> choices);
  const SearchResult& result() const { return result_; }

 private:
  bool Allows(const Hypothesis& parent, const Choices& choices, int choice) const;
  bool Ends(const Choices& choices, int choice) const;
  double Score(double log_prob, size_t tokens) const;
  void Finish(const Hypothesis& hypothesis, double log_prob, bool cut, std::optional<int32_t> end);
  void AssignSlots();

  SearchOptions options_;
  int max_tokens_;
  std::vector<Hypothesis> live_ = {{}};
  int finished_ = 0;
  SearchResult result_;
};

}  // namespace deeppipe
