// Gives each rank a GPU of its own.
#pragma once

#include "parallel/comm/world.h"
#include "runtime/cuda/cuda.h"

namespace deeppipe {

// Returns this rank's ordinal among `devices`, whether the launcher shows it all of its host's GPUs
// or only some. All ranks call it together. They all throw SharedError if one sees no GPU, or if
// two would share one and `share_gpu` does not allow that.
int ChooseGpu(World& world, const CudaDevices& devices, bool share_gpu);

}  // namespace deeppipe
