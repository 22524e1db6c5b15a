#include "runtime/io/files.h"

#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <system_error>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/console.h"

namespace deeppipe {

namespace fs = std::filesystem;

std::string ReadFile(const fs::path& path, int64_t max_bytes) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"));
  const auto check_size = [&](int64_t bytes) {
    if (bytes <= max_bytes) return;
    throw UserError("{} is over the limit of {} for this kind of file; check the path",
                    path.string(), FormatBytes(max_bytes));
  };
  std::error_code no_size;  // As for a pipe.
  if (const uintmax_t size = fs::file_size(path, no_size); !no_size) {
    check_size(static_cast<int64_t>(size));
  }
  std::string contents;
  std::array<char, 1 << 16> block;
  while (file && !std::feof(file.get()) && !std::ferror(file.get())) {
    const size_t count = std::fread(block.data(), 1, block.size(), file.get());
    check_size(static_cast<int64_t>(contents.size() + count));
    contents.append(block.data(), count);
  }
  if (!file || std::ferror(file.get())) {
    throw UserError("cannot read {}: {}; check the path", path.string(), std::strerror(errno));
  }
  return contents;
}

AtomicFile::AtomicFile(fs::path path)
    : path_(std::move(path)),
      // Two commands may be writing the same file, on different hosts.
      partial_(path_.parent_path() /
               fmt::format(".deeppipe-{:08x}.partial", std::random_device()())),
      buffer_(1 << 18),
      file_(std::fopen(partial_.c_str(), "wbx")) {
  if (file_ == nullptr) Fail();
  std::setvbuf(file_, buffer_.data(), _IOFBF, buffer_.size());
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) std::fclose(file_);
  std::error_code already_renamed;
  fs::remove(partial_, already_renamed);
}

void AtomicFile::Write(std::span<const std::byte> bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) Fail();
  // A large file goes through a few pages of the cache, which are quicker to reuse than to get.
  constexpr int64_t kMostCachedBytes = 16 << 20;
  unsynced_bytes_ += std::ssize(bytes);
  if (unsynced_bytes_ < kMostCachedBytes) return;
  Sync();
  posix_fadvise(fileno(file_), 0, 0, POSIX_FADV_DONTNEED);
}

void AtomicFile::Sync() {
  if (std::fflush(file_) != 0 || fsync(fileno(file_)) != 0) Fail();
  unsynced_bytes_ = 0;
}

void AtomicFile::Commit() {
  Sync();
  if (std::fclose(std::exchange(file_, nullptr)) != 0) Fail();
  if (std::rename(partial_.c_str(), path_.c_str()) != 0) Fail();
  SyncFolder(fs::absolute(path_).parent_path());
}

void AtomicFile::Fail() const {
  throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
}

void WriteFile(const fs::path& path, std::string_view contents) {
  AtomicFile file(path);
  file.Write(contents);
  file.Commit();
}

AppendedFile::AppendedFile(fs::path path) : path_(std::move(path)) { Append(""); }

AppendedFile::~AppendedFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

void AppendedFile::Append(std::string_view bytes) {
  waiting_ += bytes;
  if (descriptor_ < 0) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  }
  while (descriptor_ >= 0 && !waiting_.empty()) {
    const ssize_t written = write(descriptor_, waiting_.data(), waiting_.size());
    if (written < 0) break;
    waiting_.erase(0, written);
  }
  if ((descriptor_ >= 0 && waiting_.empty()) || std::exchange(warned_, true)) return;
  PrintToStderr("deeppipe: warning: cannot write {}: {}. The run goes on, and will try again\n",
                path_.string(), std::strerror(errno));
}

void AppendedFile::Sync() {
  Append("");
  fsync(descriptor_);
}

bool HasRoom(const fs::path& folder, int64_t bytes) {
  struct statvfs disk {};
  const bool tells_its_size = statvfs(folder.c_str(), &disk) == 0 && disk.f_blocks > 0;
  // Root may also use the blocks that are kept in reserve.
  const uint64_t free_blocks = geteuid() == 0 ? disk.f_bfree : disk.f_bavail;
  if (tells_its_size && std::cmp_less(free_blocks * disk.f_frsize, bytes)) return false;
  // Only asking for the room shows a quota.
  std::string name = folder / ".deeppipe-XXXXXX";
  const int descriptor = mkstemp(name.data());
  if (descriptor < 0) return errno != ENOSPC && errno != EDQUOT;
  unlink(name.c_str());
  const bool refused =
      fallocate(descriptor, 0, 0, bytes) != 0 && (errno == ENOSPC || errno == EDQUOT);
  close(descriptor);
  return !refused;
}

void SyncFolder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY);
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  const int error = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL) ? 0 : errno;
  if (descriptor >= 0) close(descriptor);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot sync " + folder.string());
  }
}

void CreateOutputFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) {
    throw UserError("cannot write to the folder {}: {}; choose another --out", folder.string(),
                    error.message());
  }
}

std::string FormatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

}  // namespace deeppipe
