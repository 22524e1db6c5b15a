// Adds up the CPU time of the threads that do a rank's work. Libraries have threads that spin or
// poll whatever happens, so the whole process's time cannot tell a busy rank from a stuck one.
#pragma once

#include <ctime>

namespace deeppipe {

// The thread that makes one counts for as long as it lives.
class WorkingThread {
 public:
  WorkingThread();
  ~WorkingThread();
  WorkingThread(const WorkingThread&) = delete;
  WorkingThread& operator=(const WorkingThread&) = delete;

  // The total of all such threads, past and present.
  static double TotalSeconds();

 private:
  double Seconds() const;

  clockid_t clock_ = {};
  double start_ = 0;
};

}  // namespace deeppipe
