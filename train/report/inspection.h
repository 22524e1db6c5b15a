// Looks at each layer of a running model, without changing it.
#pragma once

#include <memory>
#include <vector>

#include "engine/engine.h"

namespace deeppipe {

// Means over a micro-batch's tokens. Vectors are by layer, counted through both stacks.
struct Inspection {
  std::vector<double> norm_input;     // The deviation of its LayerNorms' inputs.
  std::vector<double> norms;          // How many LayerNorms that is the mean of.
  std::vector<double> self_entropy;   // Of attention, in nats.
  std::vector<double> cross_entropy;  // Likewise; 0 in a layer without cross-attention.
  std::vector<double> not_finite;     // Above 0 if the stream is not finite after the layer.
  std::vector<float> output;          // The vocabulary projection's input, row by row.
};

// The constructor and Run are collectives, and every rank gets the result.
class Inspector {
 public:
  explicit Inspector(Engine& engine);

  // Runs one of the feed's micro-batches, numbered over all replicas, forward without dropout.
  Inspection Run(const Feed& feed, int microbatch);

 private:
  RankContext rank_;
  const ModelSpec& spec_;
  Stages& stages_;
  std::unique_ptr<Executor> executor_;
};

}  // namespace deeppipe
