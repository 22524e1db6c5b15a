#include "train/saving/shared_folder.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "runtime/io/files.h"

namespace deeppipe {

std::string FindUnsharedFolder(World& world, const std::filesystem::path& folder) {
  constexpr std::string_view kWhat = "the test of the shared folder";
  const std::filesystem::path mark =
      folder / world.Broadcast(fmt::format(".shared-{}", getpid()), kWhat);
  world.Together(
      [&] {
        if (!world.is_coordinator()) return;
        CreateOutputFolder(folder);
        WriteFile(mark, "");
      },
      kWhat);
  // An NFS client remembers for a while that a name was absent, unless it tries to create it.
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::optional<int> blind = world.FirstRank(!std::filesystem::exists(mark, ignored), kWhat);
  if (world.is_coordinator()) std::filesystem::remove(mark, ignored);
  if (!blind) return "";
  return fmt::format("{} does not see what {} writes in {}; use a shared file system",
                     world.Name(*blind), world.Name(0), folder.string());
}

}  // namespace deeppipe
