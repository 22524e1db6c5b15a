// Ends the process if a library call takes too long. It is for calls that cannot be polled, and may
// never return.
#pragma once

#include <future>
#include <string>
#include <thread>

namespace deeppipe {

// Ends the process with `message` and status 1, unless it is destroyed within `seconds`. Its thread
// calls neither MPI nor CUDA, whose locks the blocked thread may hold.
class Deadline {
 public:
  Deadline(double seconds, std::string message);
  ~Deadline() { ended_.set_value(); }
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;

 private:
  std::promise<void> ended_;
  std::jthread watcher_;
};

}  // namespace deeppipe
