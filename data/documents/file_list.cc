#include "data/documents/file_list.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <functional>
#include <set>
#include <sstream>

#include "runtime/error.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

bool IsLink(const fs::path& path) { return fs::is_symlink(path); }

// Links wait until all the real folders have been seen, so that a folder keeps its own name.
std::vector<fs::path> FilesUnder(const fs::path& root, std::vector<fs::path>& repeats) {
  std::vector<fs::path> files;
  FileSet seen;
  for (std::deque<fs::path> waiting = {root}; !waiting.empty();) {
    const fs::path folder = std::move(waiting.front());
    waiting.pop_front();
    if (!seen.Add(folder)) {
      repeats.push_back(folder);
      continue;
    }
    const fs::directory_iterator entries(folder);
    for (const fs::path& path : std::set<fs::path>(begin(entries), end(entries))) {
      if (path.filename().string().starts_with('.')) continue;
      if (!fs::is_directory(path)) {
        files.push_back(path);
      } else {
        waiting.insert(IsLink(path) ? waiting.end() : waiting.begin(), path);
      }
    }
  }
  std::ranges::sort(files);
  return files;
}

// Of a file's names, the first that is not a link stays.
void RemoveRepeats(FileList& list) {
  std::vector<fs::path> real_first = list.files;
  std::stable_partition(real_first.begin(), real_first.end(), std::not_fn(IsLink));
  FileSet seen;
  std::set<fs::path> repeats;
  for (const fs::path& file : real_first) {
    if (!seen.Add(file)) repeats.insert(file);
  }
  std::erase_if(list.files, [&](const fs::path& file) { return repeats.contains(file); });
  list.repeats.insert(list.repeats.end(), repeats.begin(), repeats.end());
}

// A Megatron pair goes by its index, though it is often named by its .bin or without an ending.
fs::path WholeName(const fs::path& name) {
  const fs::path index = name.extension() == ".bin" ? fs::path(name).replace_extension(".idx")
                                                    : fs::path(name) += ".idx";
  return (name.extension() == ".bin" || !fs::exists(name)) && fs::exists(index) ? index : name;
}

}  // namespace

FileSet::Id FileSet::IdOf(const fs::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0) return {status.st_dev, status.st_ino};
  throw UserError("cannot read {}: {}; check the path", path.string(), std::strerror(errno));
}

FileList ListFiles(const std::string& names, bool (*wanted)(const fs::path&)) {
  FileList list;
  std::istringstream parts(names);
  try {
    for (std::string name; std::getline(parts, name, ',');) {
      if (!fs::is_directory(name)) {
        if (!name.empty()) list.files.push_back(WholeName(name));
        continue;
      }
      for (const fs::path& file : FilesUnder(name, list.repeats))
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
    RemoveRepeats(list);
  } catch (const fs::filesystem_error& error) {
    throw UserError("cannot read {}: {}; check the path",
                    error.path1().empty() ? names : error.path1().string(), error.code().message());
  }
  return list;
}

}  // namespace deeppipe
