// Finds out whether all ranks see the same folder.
#pragma once

#include <filesystem>
#include <string>

#include "parallel/comm/world.h"

namespace deeppipe {

// A collective, which creates the folder. Returns a message that names a rank that cannot see what
// the coordinator writes there, or nothing if all can.
std::string FindUnsharedFolder(World& world, const std::filesystem::path& folder);

}  // namespace deeppipe
