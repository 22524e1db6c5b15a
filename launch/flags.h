// Declares the flags that several commands share, and parses a command line.
#pragma once

#include <gflags/gflags.h>

#include <span>
#include <string>
#include <vector>

#include "launch/command.h"
#include "store/checkpoint_list.h"

DECLARE_string(config);
DECLARE_string(data);
DECLARE_string(ids);
DECLARE_bool(json);
DECLARE_string(out);
DECLARE_int32(ranks);
DECLARE_string(to);

namespace deeppipe {

inline constexpr Flag kCheckpointFlag = {"checkpoint", "best|last|STEP",
                                         "Which of the run's checkpoints to use (default last)."};
inline constexpr Flag kAverageFlag = {
    "average", "K", "Use the mean of that one and the K - 1 periodic ones before it."};
// Whether the command line has set the flag.
bool IsGiven(const char* flag);
// What --model and the two flags above ask for.
CheckpointChoice ChosenModel();

// Sets the command's flags and returns its `key=value` arguments. Throws UserError, where gflags'
// own parser would accept any command's flags and exit with 1 on every rank.
std::vector<std::string> ParseArguments(const Command& command,
                                        std::span<const std::string> arguments);

std::string Help(const Command& command);

}  // namespace deeppipe
