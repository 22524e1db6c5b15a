// Measures the machines of this job, and describes them as a cluster.
#pragma once

#include "engine/device.h"
#include "parallel/comm/world.h"
#include "study/forecast/workload.h"

namespace deeppipe {

// The constructor and AddSample are collectives, and bad input throws SharedError.
class Profiler {
 public:
  // Opens the devices and, if there are several ranks, times the links.
  Profiler(World& world, const proto::RuntimeConfig& runtime);

  // Times the workload's units for about `seconds`, as one of `world_size` ranks would run them. A
  // lone process stands in for that rank's neighbours with threads, since they share caches and
  // memory. A model that is too large for that time is cut down, and the planner scales the sample
  // up.
  void AddSample(const Workload& workload, int world_size, double seconds);

  const proto::Cluster& cluster() const { return cluster_; }

 private:
  void MeasureLinks();
  void MeasurePeak(const ModelSpec& spec);

  World& world_;
  Device device_;
  proto::Cluster cluster_;
};

}  // namespace deeppipe
