#include "parallel/comm/end_launcher.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "runtime/io/process.h"

namespace deeppipe {
namespace {

pid_t ParentOf(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string word; status >> word && word != "PPid:";) continue;
  pid_t parent = 0;
  status >> parent;
  return parent;
}

bool IsOpenMpiLauncher(pid_t process) {
  std::error_code unreadable;
  const std::filesystem::path name =
      std::filesystem::read_symlink(fmt::format("/proc/{}/exe", process), unreadable).filename();
  return name == "orterun" || name == "orted" || name == "prte" || name == "prted";
}

}  // namespace

void EndLauncherIfStuck() {
  const char* ranks = std::getenv("OMPI_COMM_WORLD_SIZE");
  const char* ranks_here = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (ranks == nullptr || ranks_here == nullptr || std::string_view(ranks) == ranks_here) return;
  // A wrapper script may stand between the launcher and the rank.
  pid_t launcher = getppid();
  while (launcher > 1 && !IsOpenMpiLauncher(launcher)) launcher = ParentOf(launcher);
  if (launcher <= 1) return;
  StartDetached({"/proc/self/exe", std::string(kEndLauncherArgument), std::to_string(launcher)});
}

void AwaitOrKillLauncher(pid_t launcher) {
  constexpr int kTenthsOfASecond = 35;
  for (int tenth = 0; IsOpenMpiLauncher(launcher); ++tenth) {
    if (tenth == kTenthsOfASecond) {
      // No milder signal serves: mpirun waits on after one SIGTERM, and crashes on two.
      kill(launcher, SIGKILL);
      return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

}  // namespace deeppipe
