// Gives each rank its back end, its transport and its share of the machine.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "parallel/comm/transport.h"
#include "parallel/comm/world.h"
#include "proto/config.pb.h"
#include "runtime/backend.h"

namespace deeppipe {

struct Device {
  bool is_gpu = false;
  int threads = 1;  // Of a CPU back end.
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Transport> transport;

  // The same on every rank.
  bool all_have_bf16 = false;
  std::vector<std::string> descriptions;  // By rank.
  std::vector<int64_t> memory_bytes;      // What each rank may use.

  int64_t free_at_start = 0;
  // The most that this rank has held so far.
  int64_t UsedBytes() const;
};

// What `runtime.device` asks for.
enum class GpuUse : uint8_t { kNever, kIfPresent, kRequired };
GpuUse GpuUseOf(const proto::RuntimeConfig& runtime);

// Both are collectives, and throw SharedError unless the ranks agree on a device that they have.
bool RunsOnGpus(World& world, const proto::RuntimeConfig& runtime);
Device OpenDevice(World& world, const proto::RuntimeConfig& runtime);

}  // namespace deeppipe
