// Picks the command, runs it, and turns errors into one message and an exit status.
#include <fmt/format.h>
#include <glog/logging.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "engine/input.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "launch/version.h"
#include "parallel/comm/end_launcher.h"
#include "parallel/comm/world.h"
#include "runtime/error.h"
#include "runtime/io/nearest.h"

namespace deeppipe {
namespace {

constexpr int kExitFailure = 1;

std::string Overview() {
  std::string text =
      "deeppipe trains very deep Transformers through a pipeline.\n\n"
      "Usage: [mpirun -n N] deeppipe COMMAND [flags]\n\n";
  for (const Command& command : AllCommands()) {
    text += fmt::format("  {:<10} {}\n", command.name, command.summary);
  }
  return text + "\n`deeppipe COMMAND --help` gives a command's flags and an example.\n";
}

const Command& FindCommand(const std::string& name) {
  std::vector<std::string> names;
  for (const Command& command : AllCommands()) {
    if (command.name == name) return command;
    names.emplace_back(command.name);
  }
  throw UserError("there is no command \"{}\"; {}`deeppipe --help` lists the commands", name,
                  DidYouMean(name, names));
}

bool AsksForHelp(const std::string& argument) { return argument == "--help" || argument == "-h"; }

// What to print in place of running a command; empty if a command is to run.
std::string Information(std::span<const std::string> arguments) {
  if (arguments.empty()) throw UserError("no command was given.\n\n{}", Overview());
  if (arguments[0] == "--version") return VersionText();
  if (arguments[0] == "help" && arguments.size() > 1) return Help(FindCommand(arguments[1]));
  if (arguments[0] == "help" || AsksForHelp(arguments[0])) return Overview();
  return std::ranges::any_of(arguments, AsksForHelp) ? Help(FindCommand(arguments[0])) : "";
}

int Dispatch(World& world, std::span<const std::string> arguments) {
  const Command* command = nullptr;
  Invocation invocation{.world = world};
  world.RequireSame(VersionText(), "build",
                    "install one build on every host, and compare their `deeppipe --version`");
  world.Together(
      [&] {
        if (const std::string text = Information(arguments); !text.empty()) {
          if (world.is_coordinator()) fmt::print("{}", text);
          return;
        }
        command = &FindCommand(arguments[0]);
        invocation.overrides = ParseArguments(*command, arguments.subspan(1));
      },
      "the command line to be read");
  if (command == nullptr || !(command->ranks == Ranks::kAll || world.is_coordinator())) return 0;
  const int status = command->run(invocation);
  if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  return status;
}

// Does what cannot wait for MPI's start, and returns the timeout, which bounds that start too. Any
// mistake is reported afterwards, when the ranks can agree on one message.
double BeforeStart(std::span<const std::string> arguments) {
  try {
    const Command& command = FindCommand(arguments[0]);
    if (command.before_start != nullptr) command.before_start();
    const gflags::FlagSaver unchanged;
    const std::vector<std::string> overrides = ParseArguments(command, arguments.subspan(1));
    // A pipe can be read only once.
    std::error_code absent;
    const bool rereadable = std::filesystem::is_regular_file(FLAGS_config, absent);
    return ReadConfig(rereadable ? FLAGS_config : "", overrides).runtime().timeout_seconds();
  } catch (const UserError&) {
    return World::kDefaultTimeoutSeconds;
  }
}

// Null if the arguments name no command, or only ask for its help.
const Command* CommandToRun(std::span<const std::string> arguments) {
  if (arguments.empty() || std::ranges::any_of(arguments, AsksForHelp)) return nullptr;
  const auto command = std::ranges::find(AllCommands(), arguments[0], &Command::name);
  return command == AllCommands().end() ? nullptr : &*command;
}

// A command whose result is a file outlives a closed pipe, since what it prints is only a log. An
// empty handler, unlike an ignored signal, is not passed on to other programs.
void SurviveFailedWrites(const Command& command) {
  const auto is_out = [](const Flag& flag) { return flag.name == "out" && flag.required; };
  std::signal(SIGXFSZ, [](int /*signal*/) {});
  if (std::ranges::any_of(command.flags, is_out)) std::signal(SIGPIPE, [](int /*signal*/) {});
}

// A checkpoint is read with all of its ranks' files open.
void AllowManyOpenFiles() {
  constexpr rlim_t kEnough = 1 << 16;
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= kEnough) return;
  files.rlim_cur = std::min(files.rlim_max, kEnough);
  setrlimit(RLIMIT_NOFILE, &files);
}

int Run(std::span<const std::string> arguments) {
  const Command* command = CommandToRun(arguments);
  if (command != nullptr) SurviveFailedWrites(*command);
  AllowManyOpenFiles();
  const bool alone = command == nullptr || command->ranks == Ranks::kFirstAlone;
  if (alone && World::IsLaterRank()) return 0;
  World world = alone ? World(World::Alone()) : World(BeforeStart(arguments));
  try {
    return Dispatch(world, arguments);
  } catch (const SharedError& error) {
    if (world.is_coordinator()) ReportError(error.what());
    return error.bad_input() ? kExitBadInput : kExitFailure;
  } catch (const std::exception& error) {
    const bool bad_input = dynamic_cast<const UserError*>(&error) != nullptr;
    const int status = bad_input ? kExitBadInput : kExitFailure;
    // The other ranks know nothing of this error, and would wait for this one.
    if (world.size() > 1) world.Abort(status, error.what());
    ReportError(error.what());
    return status;
  }
}

}  // namespace
}  // namespace deeppipe

int main(int argc, char** argv) {
  if (argc == 3 && argv[1] == deeppipe::kEndLauncherArgument) {
    deeppipe::AwaitOrKillLauncher(std::atoi(argv[2]));
    return 0;
  }
  // CUDA streams that share a hardware queue wait for one another, so compute could stall behind a
  // transfer. Job scripts for other trainers often set this to 1, and MPI may start the driver.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/1);
  // Until a run opens its logs, only a failed CHECK is logged.
  FLAGS_logtostderr = true;
  FLAGS_minloglevel = google::GLOG_FATAL;
  google::InitGoogleLogging(argv[0]);
  try {
    return deeppipe::Run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const deeppipe::UserError& error) {
    // The world did not form, so only SLURM can say which task should speak.
    const char* task = std::getenv("SLURM_PROCID");
    if (task == nullptr || std::atoi(task) == 0) deeppipe::ReportError(error.what());
    return deeppipe::kExitBadInput;
  }
}
