#include "runtime/io/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <mutex>
#include <system_error>

namespace deeppipe {
namespace {

// Touching a page that the file no longer has raises SIGBUS, on the thread that touched it.
thread_local sigjmp_buf* reading = nullptr;
struct sigaction earlier_handler {};

void OnBusError(int /*signal*/) {
  if (reading != nullptr) siglongjmp(*reading, 1);
  sigaction(SIGBUS, &earlier_handler, nullptr);
  raise(SIGBUS);
}

void CatchBusErrors() {
  struct sigaction handler {};
  handler.sa_handler = OnBusError;
  handler.sa_flags = SA_NODEFER;  // So that Read need not save the signal mask, which is slow.
  sigaction(SIGBUS, &handler, &earlier_handler);
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  static std::once_flag caught;
  std::call_once(caught, CatchBusErrors);
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category());
  struct stat status {};
  size_ = fstat(descriptor, &status) == 0 ? status.st_size : 0;
  void* const start =
      size_ > 0 ? mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int error = errno;
  close(descriptor);
  if (start == MAP_FAILED) throw std::system_error(error, std::generic_category());
  pages_.reset(static_cast<std::byte*>(start),
               [size = size_](void* pages) { munmap(pages, size); });
}

bool MappedFile::Read(size_t offset, std::span<std::byte> bytes) const {
  if (offset > size_ || bytes.size() > size_ - offset) return false;
  if (bytes.empty()) return true;
  sigjmp_buf escape;
  if (sigsetjmp(escape, /*savemask=*/0) != 0) {
    reading = nullptr;
    return false;
  }
  reading = &escape;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(bytes.data(), pages_.get() + offset, bytes.size());
  std::atomic_signal_fence(std::memory_order_seq_cst);
  reading = nullptr;
  return true;
}

void MappedFile::Release() const { madvise(pages_.get(), size_, MADV_DONTNEED); }

}  // namespace deeppipe
