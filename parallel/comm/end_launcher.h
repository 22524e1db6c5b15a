// Makes sure that mpirun exits once its job has failed.
#pragma once

#include <sys/types.h>

#include <string_view>

namespace deeppipe {

// When a host is cut off, mpirun waits for it for as long as TCP retries: a quarter of an hour. A
// rank that is about to abort calls this. In a job of several hosts, it leaves a process behind
// that kills this rank's mpirun, or mpirun's daemon on this host, if it is still there after 3.5
// seconds.
void EndLauncherIfStuck();

// The process that is left behind is this program again, with this argument and the launcher's id.
inline constexpr std::string_view kEndLauncherArgument = "--end-stuck-launcher";
void AwaitOrKillLauncher(pid_t launcher);

}  // namespace deeppipe
