// Spreads work over all cores, and returns the results in their original order, so that the output
// does not depend on the number of cores.
#pragma once

#include <sched.h>

#include <deque>
#include <future>
#include <utility>

#include "runtime/work_clock.h"

namespace deeppipe {

// Runs `work` on each value that `produce` gives before its first empty optional, and hands the
// results to `consume`. `produce` and `consume` run on the calling thread.
template <typename Produce, typename Work, typename Consume>
void OrderedMap(Produce produce, Work work, Consume consume) {
  cpu_set_t cores;
  const int threads = sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
  std::deque<std::future<decltype(work(*produce()))>> running;
  const auto counted = [&work](auto input) {
    const WorkingThread working;
    return work(std::move(input));
  };
  while (auto input = produce()) {
    running.push_back(std::async(std::launch::async | std::launch::deferred, counted,  //
                                 std::move(*input)));
    if (std::ssize(running) > threads) {
      consume(running.front().get());
      running.pop_front();
    }
  }
  for (auto& result : running) consume(result.get());
}

}  // namespace deeppipe
