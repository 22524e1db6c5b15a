// Describes the model to the planner, without building it.
#pragma once

#include "model/spec.h"
#include "parallel/plan/chain.h"
#include "proto/cluster.pb.h"

namespace deeppipe {

struct ChainOptions {
  bool training = true;
  bool on_gpu = false;
  int replicas = 1;
  int microbatches = 1;  // Over all replicas.
  int logit_rows = 0;
  int64_t workspace_bytes = 0;  // The back end's own.
};

Chain ModelChain(const ModelSpec& spec, const proto::Costs& costs, const ChainOptions& options);

}  // namespace deeppipe
