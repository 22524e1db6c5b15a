// Shares items of very unequal sizes among the threads of a pool. A thread takes one item at a
// time, and may offer its pieces to the threads that have found no item left.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/arena.h"
#include "runtime/cpu/thread_pool.h"

namespace deeppipe::cpu {

class Crew {
 public:
  explicit Crew(ThreadPool& pool) : pool_(pool), offers_(pool.threads()) {}

  ThreadPool& pool() const { return pool_; }

  // Runs `task` on each of [0, items), and waits for it. Each share that it gets has one item.
  void Run(int items, ThreadPool::Task task);

  // For Run's task, whose share is `own`. Runs `piece` on each of [0, pieces), on this thread and
  // on idle ones, and waits for it. Pieces start in order, so one may wait for those before it.
  void Divide(const Share& own, int pieces, ThreadPool::Task piece);

 private:
  struct alignas(kAlignment) Offer {
    // These two change only while no piece is unclaimed or running.
    const ThreadPool::Task* piece = nullptr;
    int pieces = 0;
    std::atomic<int> unclaimed = 0;
    std::atomic<int> unfinished = 0;

    // Returns whether there was one to run.
    bool RunNext(const Share& worker);
  };

  ThreadPool& pool_;
  std::vector<Offer> offers_;  // One for each thread.
};

}  // namespace deeppipe::cpu
