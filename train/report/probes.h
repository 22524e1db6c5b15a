// Writes the lines of probes.jsonl. Each says how far training has moved the model's output on a
// fixed batch, and describes every layer.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "data/examples.h"
#include "proto/checkpoint.pb.h"
#include "train/report/inspection.h"

namespace deeppipe {

// The constructor and Line are collectives.
class Probes {
 public:
  // The batch is the first micro-batch of the examples, one of which must fit. Unless `origin` is
  // that batch's, it becomes the output of the present weights, which are those after `step`.
  Probes(Engine& engine, const Examples& examples, int64_t step, proto::ProbeOrigin& origin);

  // For the weights after `step`, whose gradient had these sums of squares.
  std::string Line(int64_t step, std::span<const double> squares);

 private:
  const ModelSpec& spec_;
  const proto::ProbeOrigin& origin_;
  Inspector inspector_;
  std::unique_ptr<Feed> feed_;
};

}  // namespace deeppipe
