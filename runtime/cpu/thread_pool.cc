#include "runtime/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <system_error>

#include "runtime/error.h"
#include "runtime/tensor.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace deeppipe::cpu {
namespace {

constexpr int64_t kLeastWorkPerShare = 4096;
// Each share costs a few messages between cores, so a thread gets several only if they are large.
constexpr int kSharesPerThread = 8;
constexpr int64_t kLeastWorkPerFurtherShare = 32768;
// A waiting thread spins, then offers its core to others. An idle helper sleeps after that.
constexpr int kSpins = 256;
constexpr int kYields = 256;

#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x8040;  // MXCSR's FTZ and DAZ.
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<uint32_t>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushDenormals = 1 << 24;  // FPCR's FZ.
uint64_t FloatMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushDenormals = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t /*mode*/) {}
#endif

void Relax(int attempt) {
  if (attempt < kSpins) {
    hwy::Pause();
  } else {
    std::this_thread::yield();
  }
}

}  // namespace

void WaitUntil(FunctionRef<bool()> done) {
  for (int attempt = 0; !done(); attempt = std::min(attempt + 1, kSpins)) Relax(attempt);
}

ThreadPool::ThreadPool(int threads) : threads_(threads), queues_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] { Serve(thread); });
    }
  } catch (const std::system_error& error) {
    Stop();
    throw UserError("cannot start {} threads: {}. Lower runtime.threads", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  unclaimed_ = -1;
  unclaimed_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::Run(int items, int64_t work, Task task) {
  if (items == 0) return;
  task_ = &task;
  items_ = items;
  const auto each = static_cast<int>(
      std::clamp<int64_t>(work / threads_ / kLeastWorkPerFurtherShare, 1, kSharesPerThread));
  const int most = threads_ == 1 ? 1 : std::min(items, threads_ * each);
  shares_ = static_cast<int>(std::clamp<int64_t>(work / kLeastWorkPerShare, 1, most));
  if (shares_ == 1) {
    RunShare(0, 0);
    return;
  }
  for (int thread = 0; thread < threads_; ++thread) {
    queues_[thread].next.store(static_cast<int>(CeilDiv(int64_t{shares_} * thread, threads_)),
                               std::memory_order_relaxed);
    queues_[thread].end = static_cast<int>(CeilDiv(int64_t{shares_} * (thread + 1), threads_));
  }
  unfinished_ = shares_;
  unclaimed_ = shares_;
  unclaimed_.notify_all();
  // The caller takes whatever is left, so a helper that is asleep or has no core delays nothing.
  RunUnclaimed(0);
  WaitUntil([&] { return unfinished_ == 0; });
}

void ThreadPool::Serve(int thread) {
  while (unclaimed_ >= 0) {
    RunUnclaimed(thread);
    for (int attempt = 0; attempt < kSpins + kYields && unclaimed_ == 0; ++attempt) Relax(attempt);
    unclaimed_.wait(0);
  }
}

void ThreadPool::RunUnclaimed(int thread) {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    RunShare(Claim(thread), thread);
    --unfinished_;
  }
}

// The caller has taken one from `unclaimed_`, so some queue has a share for it.
int ThreadPool::Claim(int thread) {
  for (;; thread = (thread + 1) % threads_) {
    Queue& queue = queues_[thread];
    if (const int share = queue.next++; share < queue.end) return share;
  }
}

void ThreadPool::RunShare(int index, int thread) const {
  const size_t bytes = scratch_.size() / threads_;
  const uint64_t mode = FloatMode();
  SetFloatMode(mode | kFlushDenormals);
  (*task_)({.first = static_cast<int>(int64_t{items_} * index / shares_),
            .last = static_cast<int>(int64_t{items_} * (index + 1) / shares_),
            .thread = thread,
            .scratch = scratch_.subspan(thread * bytes, bytes)});
  SetFloatMode(mode);
}

}  // namespace deeppipe::cpu
