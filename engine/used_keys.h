// Refuses a key that a command would ignore.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/config.pb.h"

namespace deeppipe {

// Those that choose a rank's device, and that every command with ranks takes.
inline constexpr std::string_view kDeviceKeys[] = {"runtime.device", "runtime.threads",
                                                   "runtime.timeout_seconds", "runtime.memory_gib",
                                                   "runtime.share_gpu"};

// As "train.steps".
std::vector<std::string> KeysSetIn(const proto::Config& config);

// Throws UserError if `keys` has one that is not among `used`.
void RequireUsedKeys(const proto::Config& keys, std::span<const std::string_view> used,
                     std::string_view command);

}  // namespace deeppipe
