#include "launch/flags.h"

#include <algorithm>
#include <set>

#include "launch/key_list.h"
#include "runtime/error.h"
#include "runtime/io/nearest.h"

// Each command gives its own help for a flag, in its Command.
DEFINE_int32(average, 1, "");
DEFINE_string(checkpoint, "last", "");
DEFINE_string(config, "", "");
DEFINE_string(data, "", "");
DEFINE_string(ids, "", "");
DEFINE_bool(json, false, "");
DEFINE_string(model, "", "");
DEFINE_string(out, "", "");
DEFINE_int32(ranks, 0, "");
DEFINE_string(to, "", "");

namespace deeppipe {
namespace {

std::string Usage(const Flag& flag) {
  return fmt::format("--{}{}{}", flag.name, flag.value.empty() ? "" : "=", flag.value);
}

const Flag& FindFlag(const Command& command, std::string name) {
  std::ranges::replace(name, '-', '_');
  std::vector<std::string> names;
  for (const Flag& flag : command.flags) {
    if (flag.name == name) return flag;
    names.push_back(fmt::format("--{}", flag.name));
  }
  if (command.takes_overrides && name.find('.') != std::string::npos) {
    throw UserError("--{0} is not a flag; write a config key without dashes, as {0}=VALUE", name);
  }
  throw UserError("{0} has no flag --{1}; {2}`deeppipe {0} --help` lists the flags{3}",
                  command.name, name, DidYouMean("--" + name.substr(0, 100), names),
                  command.takes_overrides ? ", and config keys are written as train.steps=10" : "");
}

}  // namespace

bool IsGiven(const char* flag) { return !gflags::GetCommandLineFlagInfoOrDie(flag).is_default; }

CheckpointChoice ChosenModel() { return {FLAGS_model, FLAGS_checkpoint, FLAGS_average}; }

std::vector<std::string> ParseArguments(const Command& command,
                                        std::span<const std::string> arguments) {
  std::vector<std::string> overrides;
  std::set<std::string_view> given;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    const size_t equals = argument.find('=');
    if (!argument.starts_with('-')) {
      if (!command.takes_overrides || equals == std::string::npos) {
        throw UserError("unexpected argument \"{}\"; see `deeppipe {} --help`", argument,
                        command.name);
      }
      overrides.push_back(argument);
      continue;
    }
    const size_t dashes = argument.starts_with("--") ? 2 : 1;
    const Flag flag = FindFlag(command, argument.substr(0, equals).substr(dashes));
    std::string value;
    if (equals != std::string::npos) {
      value = argument.substr(equals + 1);
    } else if (flag.value.empty()) {
      value = "true";
    } else if (i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
      value = arguments[++i];
    }
    if ((value.empty() && !flag.may_be_empty) ||
        gflags::SetCommandLineOption(std::string(flag.name).c_str(), value.c_str()).empty()) {
      throw UserError("--{} cannot be \"{}\"; write {}", flag.name, value, Usage(flag));
    }
    given.insert(flag.name);
  }
  for (const Flag& flag : command.flags) {
    if (flag.required && !given.contains(flag.name)) {
      throw UserError("{0} needs {1}; see `deeppipe {0} --help`", command.name, Usage(flag));
    }
  }
  return overrides;
}

std::string Help(const Command& command) {
  std::string usage;
  std::string table;
  for (const Flag& flag : command.flags) {
    usage += flag.required ? " " + Usage(flag) : " [" + Usage(flag) + "]";
    table += fmt::format("  {:<24} {}\n", Usage(flag), flag.help);
  }
  if (command.takes_overrides) {
    usage += " [key=value ...]";
    table += fmt::format("  {:<24} {}\n", "key=value",
                         command.lists_keys ? "Sets one of the keys below."
                                            : "Sets a key; `deeppipe train --help` lists them.");
  }
  return fmt::format("{}\n\nUsage: deeppipe {}{}\n\n{}\nExample:\n  {}\n{}", command.summary,
                     command.name, usage, table, command.example,
                     command.lists_keys ? "\n" + KeyList() : "");
}

}  // namespace deeppipe
