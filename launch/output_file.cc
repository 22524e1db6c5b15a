#include "launch/output_file.h"

#include <unistd.h>

#include <fstream>
#include <string>

#include "runtime/error.h"

namespace deeppipe {

namespace fs = std::filesystem;

void CheckOutputFile(const fs::path& path, std::string_view flag, std::string_view mark,
                     std::initializer_list<fs::path> inputs) {
  if (path.empty()) return;
  std::error_code absent;
  if (fs::exists(path, absent) && !fs::is_regular_file(path, absent)) {
    throw UserError("{}={} is not a plain file; name a file", flag, path.string());
  }
  const fs::path folder = fs::absolute(path).parent_path();
  if (!fs::is_directory(folder, absent) || access(folder.c_str(), W_OK) != 0) {
    throw UserError("{}={} is not in a folder that can be written; create {}, or choose another",
                    flag, path.string(), folder.string());
  }
  for (const fs::path& input : inputs) {
    if (!fs::equivalent(path, input, absent)) continue;
    throw UserError("{}={} would overwrite a file that this command reads; choose another name",
                    flag, path.string());
  }
  if (!fs::exists(path, absent) || fs::is_empty(path, absent)) return;
  std::string start(256, '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  if (start.find(mark) != std::string::npos) return;
  throw UserError(
      "{}={} was not written by this flag, and would be lost; move it, or choose "
      "another name",
      flag, path.string());
}

}  // namespace deeppipe
