// Keeps every other process, on any host of a cluster, from writing to a folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace deeppipe {

// The lock is the kernel's, so it ends with its process. While it is held, its file says by whom.
// On a file system without locks, a second file that only one process can create takes its place.
class FolderLock {
 public:
  enum class IfBusy : uint8_t { kRefuse, kWait };

  // Creates the folder if it is missing. Throws UserError.
  FolderLock(std::filesystem::path folder, IfBusy if_busy);
  // Removes the lock's file, and also the folders that it created if they are still empty.
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  void Open();
  bool TryLock();
  bool TryClaim();
  [[noreturn]] void Refuse() const;

  std::filesystem::path folder_;
  std::filesystem::path file_;
  std::vector<std::filesystem::path> created_;  // The deepest comes first.
  std::filesystem::path claim_;                 // Empty where the kernel's lock works.
  int descriptor_ = -1;
};

}  // namespace deeppipe
