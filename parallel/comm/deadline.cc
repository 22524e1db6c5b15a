#include "parallel/comm/deadline.h"

#include <chrono>
#include <cstdlib>
#include <utility>

#include "parallel/comm/end_launcher.h"
#include "parallel/comm/world.h"

namespace deeppipe {

Deadline::Deadline(double seconds, std::string message)
    : watcher_([seconds, message = std::move(message), ended = ended_.get_future()] {
        const std::chrono::duration<double> patience(seconds);
        if (ended.wait_for(patience) == std::future_status::ready) return;
        ReportError(message);
        // The launcher kills the others once one has ended, so they get time to speak.
        std::this_thread::sleep_for(std::chrono::seconds(1));
        EndLauncherIfStuck();
        std::_Exit(EXIT_FAILURE);
      }) {}

}  // namespace deeppipe
