// Describes a command of the program, such as `train`, by its flags, its help and the function that
// runs it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/comm/world.h"

namespace deeppipe {

struct Invocation {
  World& world;
  std::vector<std::string> overrides;  // The `key=value` arguments.
};

struct Flag {
  std::string_view name;   // A gflags flag, with underscores.
  std::string_view value;  // How help shows its value: "FILE". Empty for a switch.
  std::string_view help;
  bool required = false;
  bool may_be_empty = false;
};

// Who runs a command that a launcher has started on several ranks.
enum class Ranks : uint8_t {
  kFirstAlone,   // The first, without MPI. The others end at once.
  kCoordinator,  // The first, while the others wait in the same world.
  kAll
};

struct Command {
  std::string_view name;
  std::string_view summary;
  std::string_view example;
  std::vector<Flag> flags;
  bool takes_overrides = false;
  bool lists_keys = false;  // Its help explains every key of the config.
  Ranks ranks = Ranks::kFirstAlone;
  // Runs before MPI starts, which can take a while.
  void (*before_start)() = nullptr;
  // Returns the exit status. On all ranks, whatever may find bad input goes in World::Together.
  int (*run)(const Invocation&) = nullptr;
};

// Each command's file defines one of these at namespace scope.
struct CommandRegistration {
  explicit CommandRegistration(Command command);
};

const std::vector<Command>& AllCommands();

}  // namespace deeppipe
