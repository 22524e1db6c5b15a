#include "launch/stop_signals.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <string_view>
#include <tuple>

namespace deeppipe {
namespace {

std::atomic<bool> signalled = false;
std::atomic<bool> announces = false;
std::atomic<int64_t> interrupted_at = 0;  // In milliseconds.

// One Ctrl-C may arrive twice: from the terminal, and through a wrapper such as `timeout`.
bool IsSecondInterrupt() {
  constexpr int64_t kEchoMilliseconds = 100;
  timespec time = {};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first = 0;
  return !interrupted_at.compare_exchange_strong(first, now) && now - first > kEchoMilliseconds;
}

// A log that nobody reads would hold up the save. A write that is blocked starts again when the
// handler returns, and then finds the new file.
void DropBlockedLog() {
  pollfd log = {.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0};
  constexpr int kPatienceMilliseconds = 200;
  if (poll(&log, 1, kPatienceMilliseconds) != 0) return;
  const int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
  dup2(nowhere, STDERR_FILENO);
  close(nowhere);
}

// A step may outlast the user's patience, or the moment that mpirun grants after Ctrl-C.
void Announce(int signal) {
  if (!announces || (signal != SIGINT && signal != SIGTERM)) return;
  const std::string_view note =
      signal == SIGINT
          ? "\ndeeppipe: stopping after this step. Ctrl-C again loses the unsaved steps\n"
          : "\ndeeppipe: stopping after this step. If the launcher does not wait, the unsaved "
            "steps are lost; SIGUSR1 has no such limit\n";
  std::ignore = write(STDERR_FILENO, note.data(), note.size());
}

void RequestStop(int signal) {
  if (signal == SIGINT && IsSecondInterrupt()) {
    std::signal(SIGINT, SIG_DFL);
    raise(SIGINT);
  }
  const int error = errno;
  const bool first = !signalled.exchange(true);
  DropBlockedLog();
  if (first) Announce(signal);
  errno = error;
}

}  // namespace

void CatchStopSignals() {
  // LSF and Grid Engine warn of a time limit with the last two.
  for (const int signal : {SIGINT, SIGUSR1, SIGTERM, SIGUSR2, SIGXCPU})
    std::signal(signal, RequestStop);
  // Under nohup, the run is meant to outlast its terminal.
  if (std::signal(SIGHUP, RequestStop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
}

void AnnounceStops() { announces = true; }

bool StopSignalled() { return signalled; }

}  // namespace deeppipe
