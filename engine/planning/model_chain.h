// Describes the model to the planner, without building it.
#pragma once

#include "model/spec/spec.h"
#include "parallel/plan/chain.h"
#include "proto/cluster.pb.h"

namespace deeppipe {

struct ChainOptions {
  bool training = true;
  bool on_gpu = false;
  int replicas = 1;
  int microbatches = 1;  // Over all replicas.
  int threads = 1;
  int evaluated_tokens = 0;  // The capacity at which a training run also evaluates, if it does.
  int validation_beam = 0;   // If that evaluation also translates.
  int64_t graph_bytes_per_kernel = 0;
};

Chain ModelChain(const ModelSpec& spec, const proto::Costs& costs, const ChainOptions& options);

}  // namespace deeppipe
