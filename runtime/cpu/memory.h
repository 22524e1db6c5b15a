// Allocates host memory, and says how much of it is left.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "runtime/backend.h"

namespace deeppipe::cpu {

// Zeroed pages, huge where the kernel has them. Throws UserError, with `name`, if there is no room.
Buffer MapMemory(int64_t bytes, std::string_view name);

// The least of what the machine, this process's control groups and its address-space limit leave.
// /proc and /sys are read under `root`.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

}  // namespace deeppipe::cpu
