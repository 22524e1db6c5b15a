// Reads cluster files, and says how long each kind of unit takes on a cluster.
#pragma once

#include <filesystem>

#include "model/spec/spec.h"
#include "parallel/plan/chain.h"
#include "proto/cluster.pb.h"

namespace deeppipe {

// Sequences of up to this mean length count as sentences.
inline constexpr double kLongSentence = 32;

// With typical rates and links, no samples and no limit on memory.
proto::Cluster TypicalCluster(bool on_gpu);

// Fills in what the file leaves out. Throws UserError.
proto::Cluster ReadCluster(const std::filesystem::path& path);

struct CostedJob {
  const ModelSpec& spec;
  proto::Sequences sequences;
  int threads = 1;
};

// Estimates the costs from counts of operations and bytes, and corrects them by the cluster's
// nearest sample.
proto::Costs CostsOn(const proto::Cluster& cluster, const CostedJob& job);

// The jitter of the nearest sample, or 0 if the cluster has no samples.
double JitterOn(const proto::Cluster& cluster, const CostedJob& job);

Link LinkOf(const proto::LinkRates& rates);

bool OnGpu(const proto::Cluster& cluster);

}  // namespace deeppipe
