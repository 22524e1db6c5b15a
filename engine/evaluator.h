// Runs the model forward over examples, for validation and scoring.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "data/examples.h"
#include "engine/engine.h"

namespace deeppipe {

// Thrown on all ranks at once, when an evaluation was asked to stop.
struct EvaluationStopped : std::exception {};

// Both the constructor and the methods are collectives.
class Evaluator {
 public:
  // `stop_requested` is polled after each pass through the pipeline.
  explicit Evaluator(Engine& engine, std::function<bool()> stop_requested = {});

  // Gives every rank the losses of each example, in order. All must fit the engine's evaluation.
  // If one cannot be read, it throws SharedError.
  void Run(const Examples& examples, FunctionRef<void(const Losses&)> each);
  Losses Total(const Examples& examples);

 private:
  RankContext rank_;
  Stages& stages_;
  std::function<bool()> stop_requested_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Feed> feed_;
};

}  // namespace deeppipe
