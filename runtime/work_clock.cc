#include "runtime/work_clock.h"

#include <pthread.h>

#include <mutex>
#include <vector>

namespace deeppipe {
namespace {

struct Threads {
  std::mutex mutex;
  std::vector<const WorkingThread*> present;
  double past_seconds = 0;
};

Threads& AllThreads() {
  static Threads threads;
  return threads;
}

}  // namespace

WorkingThread::WorkingThread() {
  pthread_getcpuclockid(pthread_self(), &clock_);
  start_ = Seconds();
  const std::scoped_lock lock(AllThreads().mutex);
  AllThreads().present.push_back(this);
}

WorkingThread::~WorkingThread() {
  const std::scoped_lock lock(AllThreads().mutex);
  std::erase(AllThreads().present, this);
  AllThreads().past_seconds += Seconds();
}

double WorkingThread::Seconds() const {
  timespec time = {};
  clock_gettime(clock_, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec) - start_;
}

double WorkingThread::TotalSeconds() {
  const std::scoped_lock lock(AllThreads().mutex);
  double seconds = AllThreads().past_seconds;
  for (const WorkingThread* thread : AllThreads().present) seconds += thread->Seconds();
  return seconds;
}

}  // namespace deeppipe
