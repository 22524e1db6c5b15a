// Runs the model forward over examples, for validation and scoring.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "data/examples.h"
#include "engine/engine.h"

namespace deeppipe {

// Both the constructor and the methods are collectives.
class Evaluator {
 public:
  explicit Evaluator(Engine& engine);

  // Gives every rank the losses of each example that fits a micro-batch, in order.
  void Run(const Examples& examples, FunctionRef<void(const Losses&)> each);
  Losses Total(const Examples& examples);

 private:
  RankContext rank_;
  Stages& stages_;
  Stack last_stack_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Feed> feed_;
};

}  // namespace deeppipe
