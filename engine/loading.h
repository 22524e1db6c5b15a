// Has all ranks open and read the same checkpoints, also while the run goes on saving.
#pragma once

#include <filesystem>
#include <vector>

#include "parallel/comm/world.h"
#include "runtime/function_ref.h"
#include "store/checkpoint_list.h"
#include "store/stored_run.h"

namespace deeppipe {

// A collective, which calls `use` on all ranks. If `use` meets damage in ReadTogether and the
// choice falls back, it is called again with the checkpoint before, so that its config and its
// weights are always of one checkpoint. Returns the damaged ones, after a warning for each.
std::vector<std::filesystem::path> UseStoredRun(World& world, const CheckpointChoice& choice,
                                                FunctionRef<void(StoredRun&)> use);

// As World::Together, for the part of `use` that reads tensors.
void ReadTogether(World& world, FunctionRef<void()> read);

}  // namespace deeppipe
