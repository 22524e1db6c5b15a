// Shares the items of one operation among threads, each with scratch memory of its own.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "runtime/function_ref.h"

namespace deeppipe::cpu {

// The items [first, last) that one thread was given.
struct Share {
  int first = 0;
  int last = 0;
  int thread = 0;
  std::span<std::byte> scratch;
};

// Spins, and then offers the core to others, until `done` returns true.
void WaitUntil(FunctionRef<bool()> done);

class ThreadPool {
 public:
  using Task = FunctionRef<void(const Share&)>;

  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  // Divides `block` evenly among the threads.
  void SetScratch(std::span<std::byte> block) { scratch_ = block; }

  // Runs `task` over [0, items), with denormals flushed to zero, and waits for it. How the items
  // are grouped depends on the thread count, so an item's result may not depend on its group.
  // `work` is a rough count of the elements touched in all: little work stays on this thread.
  void Run(int items, int64_t work, Task task);

 private:
  // The shares that a thread takes before any other's. They are the same part of each operation,
  // so their data is likely to be in its core's cache.
  struct alignas(64) Queue {
    std::atomic<int> next = 0;
    int end = 0;
  };

  void Serve(int thread);
  void Stop();
  void RunUnclaimed(int thread);
  int Claim(int thread);
  void RunShare(int index, int thread) const;

  const int threads_;
  std::span<std::byte> scratch_;
  // These three change only while no share is unclaimed or running.
  const Task* task_ = nullptr;
  int items_ = 0;
  int shares_ = 0;
  std::vector<Queue> queues_;       // By thread.
  std::atomic<int> unclaimed_ = 0;  // Negative tells the helpers to stop.
  std::atomic<int> unfinished_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace deeppipe::cpu
