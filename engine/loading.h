// Has all ranks read a run's newest checkpoint that is whole, on any layout.
#pragma once

#include <filesystem>
#include <vector>

#include "model/parameters/tensor_table.h"
#include "parallel/comm/world.h"
#include "runtime/function_ref.h"
#include "store/checkpoint.h"

namespace deeppipe {

// A collective. All ranks call `load` on each checkpoint, newest first, until none of them meets
// damage. Returns the damaged ones, after a warning for each. If all are damaged, that is bad
// input.
std::vector<std::filesystem::path> LoadNewestWhole(World& world, const std::filesystem::path& run,
                                                   FunctionRef<void(CheckpointReader&)> load);

// A collective. Gives `use` the newest manifest, and the mean weights of the newest `average`
// checkpoints. With an average of one, it falls back as above, so `use` may run again.
void ReadWeights(World& world, const std::filesystem::path& run, int average,
                 FunctionRef<void(const proto::Manifest&, TensorSource)> use);

}  // namespace deeppipe
