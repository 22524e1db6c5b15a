// Starts this program again, on some ranks of the machine or the allocation.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "parallel/comm/world.h"
#include "proto/config.pb.h"
#include "runtime/io/process.h"

namespace deeppipe {

// Each run is a job of its own, so that its peak memory is its own and its failure ends nothing
// else. It goes through srun inside a SLURM allocation, unless mpirun started this program.
class Launcher {
 public:
  // Only the coordinator uses it.
  explicit Launcher(World& world) : world_(world) {}

  // The most ranks that can have a device each.
  int Capacity(const proto::RuntimeConfig& runtime) const;

  // All output also goes to `log`.
  ProcessResult Run(int world_size, const std::vector<std::string>& arguments,
                    const std::filesystem::path& log) const;

 private:
  std::vector<std::string> Prefix(int world_size) const;

  World& world_;
};

// The first error that a run printed, if it printed one.
std::string ErrorIn(const ProcessResult& result);
// Throws std::runtime_error, with that error.
void RequireSuccess(std::string_view command, const ProcessResult& result,
                    const std::filesystem::path& log);

}  // namespace deeppipe
