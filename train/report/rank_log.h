// Each rank's own log, in the run's folder.
#pragma once

#include <filesystem>

#include "parallel/comm/world.h"

namespace deeppipe {

// From now on, glog appends to RUN/logs/rank-N.log. The folder RUN must exist.
void OpenRankLog(const World& world, const std::filesystem::path& run);

}  // namespace deeppipe
