// The inputs of a forecast. They are the job's config and data, and the threads and memory that
// each of its ranks would get on a cluster.
#pragma once

#include <cstdint>

#include "engine/input.h"
#include "engine/planning/packing.h"
#include "proto/cluster.pb.h"

namespace deeppipe {

struct Workload : Input {
  Packing packing;
};

Workload MeasureWorkload(Input input);

// What each rank of a job gets. CPU ranks that are too few to fill a host share out its cores.
struct Allotment {
  int ranks_per_host = 1;
  int threads = 1;
  int64_t memory_bytes = 0;  // 0 for no limit.
};
Allotment Allot(const proto::Cluster& cluster, const proto::RuntimeConfig& runtime, int world_size);

}  // namespace deeppipe
