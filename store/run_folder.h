// Locks a run's folder, so that only one job writes to it at a time.
#pragma once

#include <filesystem>

#include "proto/config.pb.h"

namespace deeppipe {

// The lock is the kernel's, so it ends with the process, and a dead job never blocks the next.
class RunFolder {
 public:
  // Takes the lock if the folder has been a run's before. It changes nothing, so that bad input
  // leaves no trace. Throws UserError if another job has the lock.
  explicit RunFolder(std::filesystem::path path);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  // Creates and locks the folder, clears away unfinished checkpoints, and stores the config.
  // Unless the job resumes, the folder must hold no checkpoint.
  void Claim(const proto::Config& config, bool resumes);

 private:
  void Lock(bool create);

  std::filesystem::path path_;
  int lock_ = -1;
};

}  // namespace deeppipe
