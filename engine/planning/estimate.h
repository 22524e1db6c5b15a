// Estimates how long a layer, the embeddings and the vocabulary head each take, from counts of
// operations and bytes and from a device's rates.
#pragma once

#include "model/spec/spec.h"
#include "proto/cluster.pb.h"
#include "runtime/muon.h"

namespace deeppipe {

// What the back end will ask for, as Backend defines them. Finding out needs no GPU.
struct BackendNeeds {
  int logit_rows = 0;
  int64_t workspace_bytes = 0;
};
BackendNeeds NeedsOf(const ModelSpec& spec, bool on_gpu, int threads);

// What one micro-batch's forward and backward pass through the whole head come to.
struct HeadCounts {
  double flops = 0;
  double bytes = 0;
  double launches = 0;
};
HeadCounts CountHead(const ModelSpec& spec, double rows, int logit_rows);

// The operations that Muon queues for these matrices, without those that many matrices share.
int64_t MuonLaunches(std::span<const MuonShape> shapes, bool on_gpu);

struct EstimatedDevice {
  const proto::Rates& rates;
  bool on_gpu = false;
  int threads = 1;
};
// A layer's costs are the mean of its stack's.
proto::Costs EstimateCosts(const ModelSpec& spec, const proto::Sequences& sequences,
                           const EstimatedDevice& device);
// Moves that mean to what this layer's scheme costs at its own depth.
proto::PassSeconds AtOwnDepth(proto::PassSeconds mean, const ModelSpec& spec, LayerId layer,
                              const proto::Costs& costs, bool on_gpu);

}  // namespace deeppipe
