// Measures the loss on held-out text, how much worse that loss is with the wrong sources, and how
// well the text is translated.
#pragma once

#include <functional>
#include <optional>

#include "data/corpus.h"
#include "data/piece_counts.h"
#include "engine/evaluator.h"
#include "train/report/metrics.h"

namespace deeppipe {

// The constructor and the methods that run the model are collectives. Those methods throw
// EvaluationStopped once `stop_requested` holds on any rank, and SharedError for a damaged corpus.
class Validator {
 public:
  // `counts` is null for synthetic data.
  Validator(Engine& engine, const proto::Config& config, const Corpus& corpus,
            const PieceCounts* counts, std::function<bool()> stop_requested);

  // False if the run does not validate, or has nothing to validate on.
  bool enabled() const { return enabled_; }
  Validation Validate();
  // The source gain on a few pairs, which are training pairs unless the run validates. It is empty
  // unless the model is a translator.
  std::optional<double> SampleSourceGain();
  // Whether the weights give a finite loss on a few made-up pairs. It neither stops nor reads the
  // corpus, and needs `train.save`.
  bool WeightsWork();
  // The loss on a few training pairs, or nothing if the corpus is damaged. It does not stop either.
  std::optional<double> SampleTrainingNll();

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

  Losses TotalWithoutStopping(const Examples& pairs);
  // The pairs are of one direction, so that a wrong source keeps its language and its tag.
  Sums Measure(const Examples& pairs);

  Engine& engine_;
  World& world_;
  const ModelSpec& spec_;
  const Corpus& corpus_;
  bool enabled_;
  int beam_;
  std::function<bool()> stop_requested_;
  bool may_stop_ = true;
  std::optional<double> baseline_;
  std::optional<Evaluator> evaluator_;
};

}  // namespace deeppipe
