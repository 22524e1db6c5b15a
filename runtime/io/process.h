// Starts other programs. Their arguments never pass through a shell.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace deeppipe {

struct Process {
  std::vector<std::string> command;  // The program is looked for on the PATH.
  // If set, the output is also kept in this file.
  std::filesystem::path log;
  // Says which of our variables, each given as NAME=VALUE, the child inherits. The default is all.
  std::function<bool(std::string_view)> inherits;
  std::vector<std::string> more_variables;
  std::optional<double> timeout_seconds;
  bool on_every_core = false;  // Otherwise it is bound to the cores that this process is.
};

struct ProcessResult {
  static constexpr int kTimedOut = 124;
  static constexpr int kNoSuchProgram = 127;
  static constexpr int kKilled = 137;

  int status = 0;      // As a shell gives it: a signal adds 128 to its number.
  std::string output;  // Standard output and standard error together.
};

// Waits for the program, which gets no input. If this process dies first, the child gets SIGTERM.
ProcessResult RunProcess(const Process& process);

// Starts a program in a session of its own, where a signal to this process's group cannot reach it,
// and does not wait for it. It copies none of this process's memory. Returns false if it fails.
bool StartDetached(std::vector<std::string> command);

bool IsOnPath(const std::string& program);

std::filesystem::path ThisProgram();
std::string HostName();

}  // namespace deeppipe
