// Declares the flags that several commands share, and parses a command line.
#pragma once

#include <gflags/gflags.h>

#include <span>
#include <string>
#include <vector>

#include "launch/command.h"

DECLARE_int32(average);
DECLARE_string(config);
DECLARE_string(data);
DECLARE_bool(json);
DECLARE_string(model);
DECLARE_string(out);
DECLARE_int32(ranks);
DECLARE_string(to);

namespace deeppipe {

inline constexpr Flag kAverageFlag = {"average", "K", "Use the mean of the newest K checkpoints."};

// Sets the command's flags and returns its `key=value` arguments. Throws UserError, where gflags'
// own parser would accept any command's flags and exit with 1 on every rank.
std::vector<std::string> ParseArguments(const Command& command,
                                        std::span<const std::string> arguments);

std::string Help(const Command& command);

}  // namespace deeppipe
