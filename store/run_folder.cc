#include "store/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "store/checkpoint.h"

namespace deeppipe {

namespace fs = std::filesystem;

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) { Lock(false); }

RunFolder::~RunFolder() {
  if (lock_ >= 0) close(lock_);
}

void RunFolder::Lock(bool create) {
  if (lock_ >= 0) return;
  lock_ = open((path_ / ".lock").c_str(), O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0666);
  if (lock_ < 0) return;
  // A job that was just killed can take a moment to go. A file system without locks gives another
  // error than EWOULDBLOCK, and the run goes on unguarded.
  constexpr int kTries = 30;
  for (int tries = 1; flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++tries) {
    if (tries == kTries) {
      close(std::exchange(lock_, -1));
      throw UserError("another job is writing to {}; wait for it to end, or choose another --out",
                      path_.string());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

void RunFolder::Claim(const proto::Config& config, bool resumes) {
  CreateOutputFolder(path_);
  Lock(true);
  if (!resumes && !ListCheckpoints(path_).empty()) {
    throw UserError("{} already holds a run; choose another --out", path_.string());
  }
  CreateOutputFolder(path_ / "checkpoints");
  for (const fs::path& entry : fs::directory_iterator(path_ / "checkpoints")) {
    if (entry.extension() == ".partial") fs::remove_all(entry);
  }
  WriteFile(path_ / "config.txtpb", ToText(config));
}

}  // namespace deeppipe
