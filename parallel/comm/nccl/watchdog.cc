#include "parallel/comm/nccl/watchdog.h"

#include <utility>

namespace deeppipe {

Watchdog::Watchdog(double seconds, std::function<void()> bark)
    : patience_(seconds),
      bark_(std::move(bark)),
      thread_([this](const std::stop_token& stop) { Watch(stop); }) {}

std::unique_lock<std::mutex> Watchdog::Pause() {
  std::unique_lock lock(mutex_);
  last_seen_ = Clock::now();
  return lock;
}

void Watchdog::Watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval(200);
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
    if (Clock::now() - last_seen_ < patience_) continue;
    bark_();
    last_seen_ = Clock::now();
  }
}

}  // namespace deeppipe
