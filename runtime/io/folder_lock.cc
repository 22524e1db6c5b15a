#include "runtime/io/folder_lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/console.h"
#include "runtime/io/files.h"
#include "runtime/io/process.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// A job that was just killed can take a moment to go.
constexpr std::chrono::seconds kPatience(3);
constexpr std::chrono::milliseconds kInterval(20);

std::string Holder() {
  const char* job = std::getenv("SLURM_JOB_ID");
  return fmt::format("process {} on {}{}\n", getpid(), HostName(),
                     job != nullptr ? fmt::format(", in SLURM job {}", job) : "");
}

bool StillHasName(int descriptor, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

FolderLock::FolderLock(fs::path folder, IfBusy if_busy)
    : folder_(std::move(folder)), file_(folder_ / ".deeppipe-lock") {
  std::error_code unreadable;
  for (fs::path above = fs::absolute(folder_); !fs::exists(above, unreadable) && !unreadable;
       above = above.parent_path()) {
    created_.push_back(above);
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!TryLock()) {
    if (if_busy == IfBusy::kRefuse && std::chrono::steady_clock::now() > deadline) Refuse();
    std::this_thread::sleep_for(kInterval);
  }
  const std::string holder = Holder();
  std::ignore = ftruncate(descriptor_, 0);
  std::ignore = write(descriptor_, holder.data(), holder.size());
  fsync(descriptor_);
}

FolderLock::~FolderLock() {
  if (StillHasName(descriptor_, file_)) unlink(file_.c_str());
  close(descriptor_);
  for (const fs::path& folder : created_) rmdir(folder.c_str());
}

// The last holder may remove the folder at any moment.
void FolderLock::Open() {
  for (int tries = 0; descriptor_ < 0; ++tries) {
    std::error_code error;
    fs::create_directories(folder_, error);
    descriptor_ = open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ >= 0 || (errno == ENOENT && tries < 3)) continue;
    throw UserError("cannot write to the folder {}: {}; choose another --out", folder_.string(),
                    error ? error.message() : std::strerror(errno));
  }
}

// Unlike flock, fcntl's locks hold across hosts on GPFS too.
bool FolderLock::TryLock() {
  Open();
  struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  const int error = fcntl(descriptor_, F_OFD_SETLK, &whole) == 0 ? 0 : errno;
  if (error != 0 && error != EAGAIN && error != EACCES) {
    PrintToStderr("deeppipe: warning: {} cannot be locked ({}), so start no other job on it\n",
                  folder_.string(), std::strerror(error));
    return true;
  }
  // A lock on a file that its last holder has removed keeps nobody out.
  if (error == 0 && StillHasName(descriptor_, file_)) return true;
  close(std::exchange(descriptor_, -1));
  return false;
}

void FolderLock::Refuse() const {
  std::string holder;
  std::getline(std::ifstream(file_), holder);
  throw UserError(
      "another job is writing to {} ({:.200}); wait for it to end, or choose another --out. If its "
      "host has gone down, NFS may keep its lock: delete {}",
      folder_.string(), holder, file_.string());
}

}  // namespace deeppipe
