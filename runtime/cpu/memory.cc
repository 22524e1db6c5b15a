#include "runtime/cpu/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe::cpu {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The number that follows the word `key` in a file, or that opens it if there is no key.
std::optional<int64_t> ReadNumber(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) {
  }
  int64_t number = 0;
  if (file >> number) return number;
  return std::nullopt;
}

// The names in one version of the control-group interface.
struct CgroupFiles {
  const char* marker;  // What precedes the group's path in /proc/self/cgroup.
  const char* mount;
  const char* limit;
  const char* usage;
  const char* cache[2];  // In memory.stat: cached files, which the kernel gives up on demand.
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"0::/", "sys/fs/cgroup", "memory.max", "memory.current", {"inactive_file", "active_file"}},
    {":memory:/",
     "sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_inactive_file", "total_active_file"}}};

int64_t RoomInGroup(const fs::path& folder, const CgroupFiles& files) {
  const std::optional<int64_t> limit = ReadNumber(folder / files.limit);
  if (!limit) return kUnlimited;
  int64_t used = ReadNumber(folder / files.usage).value_or(0);
  for (const char* key : files.cache) used -= ReadNumber(folder / "memory.stat", key).value_or(0);
  return *limit - std::max<int64_t>(used, 0);
}

// A limit may be set on any ancestor: SLURM puts it on the job, above the task's own group.
int64_t RoomInGroups(const fs::path& root, const CgroupFiles& files) {
  fs::path folder = root / files.mount;
  int64_t room = RoomInGroup(folder, files);
  std::ifstream groups(root / "proc/self/cgroup");
  const std::string_view marker = files.marker;
  for (std::string line; std::getline(groups, line);) {
    const size_t at = line.find(marker);
    if (at == std::string::npos) continue;
    for (const fs::path& part : fs::path(line.substr(at + marker.size()))) {
      folder /= part;
      room = std::min(room, RoomInGroup(folder, files));
    }
    break;
  }
  return room;
}

int64_t RoomInAddressSpace(const fs::path& root) {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur >= kUnlimited) return kUnlimited;
  const int64_t mapped = ReadNumber(root / "proc/self/status", "VmSize:").value_or(0) * 1024;
  return static_cast<int64_t>(limit.rlim_cur) - mapped;
}

}  // namespace

Buffer MapMemory(int64_t bytes, std::string_view name) {
  if (bytes == 0) return {};
  // Only aligned stretches get huge pages, so map more than is asked for and trim both ends.
  const int64_t slack = bytes >= kHugePage ? kHugePage : 0;
  const int64_t size = RoundUp(bytes, getpagesize());
  void* mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw UserError(
        "out of memory: {} needs {}, and {} is free. Use more machines, a smaller model, "
        "pipeline.recompute=true or a smaller train.microbatch_tokens",
        name, FormatBytes(bytes), FormatBytes(AvailableMemory()));
  }
  auto* data = static_cast<std::byte*>(mapped);
  if (slack > 0) {
    const auto address = reinterpret_cast<intptr_t>(mapped);
    const int64_t head = RoundUp(address, kHugePage) - address;
    if (head > 0) munmap(data, head);
    data += head;
    munmap(data + size, slack - head);
    madvise(data, size, MADV_HUGEPAGE);
  }
  return {data, bytes, [](std::byte* block, int64_t length) { munmap(block, length); }};
}

int64_t AvailableMemory(const fs::path& root) {
  const std::optional<int64_t> kibibytes = ReadNumber(root / "proc/meminfo", "MemAvailable:");
  int64_t room = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * getpagesize();
  for (const CgroupFiles& files : kCgroupVersions) room = std::min(room, RoomInGroups(root, files));
  return std::max<int64_t>(std::min(room, RoomInAddressSpace(root)), 0);
}

}  // namespace deeppipe::cpu
