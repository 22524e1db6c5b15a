#include "data/documents/file_list.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "runtime/error.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> FilesUnder(const fs::path& folder) {
  std::vector<fs::path> files;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink);
  for (; entry != fs::recursive_directory_iterator(); ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

// A Megatron pair goes by its index, though it is often named by its .bin or without an ending.
fs::path WholeName(const fs::path& name) {
  const fs::path index = name.extension() == ".bin" ? fs::path(name).replace_extension(".idx")
                                                    : fs::path(name) += ".idx";
  return (name.extension() == ".bin" || !fs::exists(name)) && fs::exists(index) ? index : name;
}

}  // namespace

FileList ListFiles(const std::string& names, bool (*wanted)(const fs::path&)) {
  FileList list;
  std::istringstream parts(names);
  try {
    for (std::string name; std::getline(parts, name, ',');) {
      if (!fs::is_directory(name)) {
        if (!name.empty()) list.files.push_back(WholeName(name));
        continue;
      }
      for (const fs::path& file : FilesUnder(name))
        (wanted(file) ? list.files : list.left_out).push_back(file);
    }
    std::set<fs::path> seen;
    for (const fs::path& file : list.files) {
      if (!fs::is_regular_file(fs::canonical(file))) {
        throw UserError("{} is not a regular file; save its contents in one", file.string());
      }
      if (seen.insert(fs::absolute(file).lexically_normal()).second) continue;
      throw UserError("{} comes twice in {}; name it once", file.string(), names);
    }
  } catch (const fs::filesystem_error& error) {
    throw UserError("cannot read {}: {}; check the path",
                    error.path1().empty() ? names : error.path1().string(), error.code().message());
  }
  return list;
}

}  // namespace deeppipe
