#include "runtime/io/folder_lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <regex>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/files.h"
#include "runtime/io/process.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// A job that was just killed can take a moment to go.
constexpr std::chrono::seconds kPatience(3);
constexpr std::chrono::milliseconds kInterval(20);

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string Holder() {
  const std::string job = Variable("SLURM_JOB_ID");
  const std::string restarts = Variable("SLURM_RESTART_COUNT");
  return fmt::format("process {} on {}{}{}\n", getpid(), HostName(),
                     job.empty() ? "" : ", in SLURM job " + job,
                     job.empty() || restarts.empty() ? "" : ", restart " + restarts);
}

std::string FirstLine(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

// That can be known of a process on this host, and of an earlier start of this SLURM job.
bool HasEnded(const std::string& holder) {
  const std::regex form(
      R"(process (\d{1,9}) on ([^,]*)(?:, in SLURM job (\d+)(?:, restart (\d+))?)?)");
  std::smatch parts;
  if (!std::regex_match(holder, parts, form)) return false;
  if (parts[3].matched && parts[3] == Variable("SLURM_JOB_ID") &&
      parts[4] != Variable("SLURM_RESTART_COUNT")) {
    return true;
  }
  return parts[2] == HostName() && kill(std::stoi(parts[1]), 0) != 0 && errno == ESRCH;
}

bool CreateAlone(const fs::path& file, const std::string& text) {
  const int descriptor = open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return false;
  std::ignore = write(descriptor, text.data(), text.size());
  close(descriptor);
  return true;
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
  if (!claim_.empty()) unlink(claim_.c_str());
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
  if (error != 0 && error != EAGAIN && error != EACCES && TryClaim()) return true;
  // A lock on a file that its last holder has removed keeps nobody out.
  if (error == 0 && StillHasName(descriptor_, file_)) return true;
  close(std::exchange(descriptor_, -1));
  return false;
}

// A dead holder's claim is removed under a guard, so that nobody removes its successor's instead.
bool FolderLock::TryClaim() {
  claim_ = folder_ / ".deeppipe-claim";
  const fs::path guard = folder_ / ".deeppipe-claim-guard";
  if (const std::string holder = FirstLine(claim_); HasEnded(holder) && CreateAlone(guard, "")) {
    if (FirstLine(claim_) == holder) unlink(claim_.c_str());
    unlink(guard.c_str());
  }
  return CreateAlone(claim_, Holder());
}

void FolderLock::Refuse() const {
  const fs::path& file = claim_.empty() ? file_ : claim_;
  throw UserError(
      "another job is writing to {} ({:.200}); wait for it to end, or choose another --out. {}: "
      "delete {}",
      folder_.string(), FirstLine(file),
      claim_.empty() ? "If its host has gone down, NFS may keep its lock"
                     : "This file system has no locks, so if that job has crashed, its claim stays",
      file.string());
}

}  // namespace deeppipe
