#include "study/forecast/workload.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/planning/costs.h"

namespace deeppipe {

Workload MeasureWorkload(Input input) {
  const Packing packing = MeasurePacking(input.config, input.corpus);
  return {std::move(input), packing};
}

Allotment Allot(const proto::Cluster& cluster, const proto::RuntimeConfig& runtime,
                int world_size) {
  const int devices = cluster.devices_per_host();
  Allotment share = {.ranks_per_host = std::min(world_size, devices)};
  double gib = cluster.memory_gib_per_device();
  if (!OnGpu(cluster)) {
    share.threads = runtime.threads() > 0 ? runtime.threads() : std::max(1, devices / world_size);
    share.ranks_per_host = std::clamp(devices / share.threads, 1, world_size);
    gib *= 1.0 * devices / share.ranks_per_host;
  }
  if (runtime.memory_gib() > 0) {
    gib = gib > 0 ? std::min(gib, runtime.memory_gib()) : runtime.memory_gib();
  }
  share.memory_bytes = static_cast<int64_t>(std::ceil(std::ldexp(std::min(gib, 0x1p30), 30)));
  return share;
}

}  // namespace deeppipe
