// Shows that a long piece of work, which cannot say how far it has got, is still going on.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>

#include "runtime/io/console.h"

namespace deeppipe {

// While it lives, it prints lines such as "still planning, after 13 s" to standard error.
class Ticker {
 public:
  explicit Ticker(std::string doing, std::chrono::milliseconds first = std::chrono::seconds(3))
      : thread_([doing = std::move(doing), first](const std::stop_token& stop) {
          using Clock = std::chrono::steady_clock;
          const Clock::time_point start = Clock::now();
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any sleeper;
          for (auto pause = first;; pause = std::chrono::seconds(5)) {
            if (sleeper.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); })) return;
            const std::chrono::duration<double> passed = Clock::now() - start;
            PrintToStderr("still {}, after {:.0f} s\n", doing, passed.count());
          }
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace deeppipe
