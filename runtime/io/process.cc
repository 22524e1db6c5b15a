#include "runtime/io/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <system_error>
#include <tuple>

#include "runtime/io/files.h"

namespace deeppipe {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& one) { return one.data(); });
  return pointers;
}

std::vector<std::string> WordsOf(const Process& process) {
  std::vector<std::string> words;
  if (process.timeout_seconds) {
    words = {"timeout", "--kill-after=2", fmt::format("{:.1f}", *process.timeout_seconds)};
  }
  words.insert(words.end(), process.command.begin(), process.command.end());
  return words;
}

std::vector<std::string> VariablesOf(const Process& process) {
  std::vector<std::string> variables = process.more_variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!process.inherits || process.inherits(*entry)) variables.emplace_back(*entry);
  }
  return variables;
}

int WaitFor(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& log)
      : descriptor_(log.empty() ? memfd_create("output", MFD_CLOEXEC)
                                : open(log.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
    if (descriptor_ >= 0) return;
    throw std::system_error(errno, std::generic_category(), "cannot write " + log.string());
  }
  ~OutputFile() { close(descriptor_); }
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  int descriptor() const { return descriptor_; }
  std::string Read() const {
    return ReadFile(fmt::format("/proc/self/fd/{}", descriptor_), int64_t{1} << 30);
  }

 private:
  int descriptor_;
};

}  // namespace

ProcessResult RunProcess(const Process& process) {
  // The child may not allocate, so all that it needs is made here.
  std::vector<std::string> words = WordsOf(process);
  std::vector<std::string> variables = VariablesOf(process);
  const std::vector<char*> argv = Pointers(words);
  const std::vector<char*> envp = Pointers(variables);
  const std::string missing = fmt::format("error: cannot start {}; is it on the PATH?\n", words[0]);
  cpu_set_t every_core;
  std::memset(&every_core, 0xff, sizeof(every_core));
  const OutputFile output(process.log);

  const pid_t child = fork();
  if (child < 0)
    throw std::system_error(errno, std::generic_category(), "cannot start " + words[0]);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (process.on_every_core) sched_setaffinity(0, sizeof(every_core), &every_core);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output.descriptor(), STDOUT_FILENO);
    dup2(output.descriptor(), STDERR_FILENO);
    execvpe(argv[0], argv.data(), envp.data());
    std::ignore = write(STDERR_FILENO, missing.data(), missing.size());
    _exit(ProcessResult::kNoSuchProgram);
  }
  const int status = WaitFor(child);
  return {status, output.Read()};
}

bool StartDetached(std::vector<std::string> command) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&files, stream, "/dev/null", O_RDWR, 0);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const std::vector<char*> argv = Pointers(command);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &files, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error == 0;
}

bool IsOnPath(const std::string& program) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (access((std::filesystem::path(folder) / program).c_str(), X_OK) == 0) return true;
  }
  return false;
}

std::filesystem::path ThisProgram() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::string HostName() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace deeppipe
