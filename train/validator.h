// Measures the loss on held-out text, and how much worse that loss is with the wrong sources.
#pragma once

#include <optional>

#include "data/corpus.h"
#include "data/piece_counts.h"
#include "engine/evaluator.h"
#include "train/report/metrics.h"

namespace deeppipe {

// The constructor and the methods that run the model are collectives.
class Validator {
 public:
  // `counts` is null for synthetic data.
  Validator(Engine& engine, const proto::TrainConfig& train, const Corpus& corpus,
            const PieceCounts* counts);

  // False if the run does not validate, or has nothing to validate on.
  bool enabled() const { return enabled_; }
  Validation Validate();
  // The source gain on a few pairs, which are training pairs unless the run validates. It is empty
  // unless the model is a translator.
  std::optional<double> SampleSourceGain();

 private:
  // Sums over pairs. `gain` is the loss with the wrong sources minus the loss with the right ones.
  struct Sums {
    double nll = 0;
    double tokens = 0;
    double gain = 0;
    double gain_tokens = 0;

    void Add(const Sums& other);
    std::optional<double> source_gain() const;
  };

  // The pairs are of one direction, so that a wrong source keeps its language and its tag.
  Sums Measure(const Examples& pairs);

  const ModelSpec& spec_;
  const Corpus& corpus_;
  bool enabled_ = false;
  std::optional<double> baseline_;
  std::optional<Evaluator> evaluator_;
};

}  // namespace deeppipe
