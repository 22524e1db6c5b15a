#include "runtime/io/output_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <regex>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// The hidden folder, and what it holds.
constexpr std::string_view kWork = ".deeppipe-draft";
constexpr std::string_view kWriting = "writing";
// Once `kWriting` has taken this name, the commit will be finished, by this command or the next.
constexpr std::string_view kNew = "new";
constexpr std::string_view kStale = "stale";  // Lists the old files that have no successor.
constexpr std::string_view kOld = "old";      // Has hard links to the old files.
constexpr std::string_view kShown = "shown";  // A symbolic link to `kOld`, and then to `kNew`.

bool IsTaken(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

bool LinksTo(const fs::path& link, const fs::path& target) {
  std::error_code not_a_link;
  return fs::read_symlink(link, not_a_link) == target;
}

// Replaces `link` in one step.
bool Relink(const fs::path& link, const fs::path& target, const fs::path& spare) {
  unlink(spare.c_str());
  if (symlink(target.c_str(), spare.c_str()) != 0) return false;
  fs::rename(spare, link);
  return true;
}

}  // namespace

FileNames FilesMatching(const fs::path& folder, const std::string& pattern) {
  const std::regex wanted(pattern);
  FileNames names;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(folder, absent)) {
    if (std::regex_match(entry.filename().string(), wanted)) names.insert(entry.filename());
  }
  return names;
}

OutputFolder::OutputFolder(fs::path path, FolderLock::IfBusy if_busy)
    : path_(std::move(path)), lock_(path_, if_busy), work_(path_ / kWork) {
  if (IsTaken(work_ / kNew)) Publish();
  fs::remove_all(work_);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  if (!IsTaken(work_ / kNew)) fs::remove_all(work_, ignored);
}

void OutputFolder::RequireFree(const FileNames& names, const FileNames& earlier) const {
  for (const std::string& name : names) {
    if (earlier.contains(name) || !IsTaken(path_ / name)) continue;
    throw UserError(
        "{} was not written by this command, or may have changed since, and would be lost; move "
        "it, or "
        "choose another --out",
        (path_ / name).string());
  }
}

fs::path OutputFolder::Draft() const {
  fs::create_directories(work_ / kWriting);
  return work_ / kWriting;
}

void OutputFolder::Commit(const FileNames& earlier) const {
  const FileNames fresh = FilesMatching(Draft(), ".*");
  RequireFree(fresh, earlier);
  std::string stale;
  for (const std::string& name : earlier) {
    if (!fresh.contains(name) && IsTaken(path_ / name)) stale += name + "\n";
  }
  if (!stale.empty()) WriteFile(work_ / kStale, stale);
  fs::rename(work_ / kWriting, work_ / kNew);
  SyncFolder(work_);
  Publish();
}

// Every step may be repeated.
void OutputFolder::Publish() const {
  const FileNames fresh = FilesMatching(work_ / kNew, ".*");
  FileNames all = fresh;
  std::ifstream stale(work_ / kStale);
  for (std::string name; std::getline(stale, name);) all.insert(fs::path(name).filename());
  stale.close();

  if (all.size() > 1 && !LinksTo(work_ / kShown, kNew)) SwitchView(all);
  for (const std::string& name : all) {
    if (fresh.contains(name)) {
      fs::rename(work_ / kNew / name, path_ / name);
    } else {
      fs::remove(path_ / name);
    }
  }
  SyncFolder(path_);
  fs::remove(work_ / kNew);
  fs::remove_all(work_);
}

// No call renames several files at once. So each name first becomes a link through `kShown` to its
// old file, and then one rename of `kShown` shows all the new ones. A file system without links
// goes without this, and is whole again when the commit is finished.
void OutputFolder::SwitchView(const FileNames& names) const {
  const fs::path spare = work_ / "link";
  fs::create_directory(work_ / kOld);
  if (!Relink(work_ / kShown, kOld, spare)) return;
  for (const std::string& name : names) {
    const fs::path file = path_ / name;
    const fs::path shown = fs::path(kWork) / kShown / name;
    if (LinksTo(file, shown)) continue;
    const bool kept = linkat(AT_FDCWD, file.c_str(), AT_FDCWD, (work_ / kOld / name).c_str(),
                             AT_SYMLINK_FOLLOW) == 0;
    if (!(kept || errno == ENOENT || errno == EEXIST) || !Relink(file, shown, spare)) return;
  }
  SyncFolder(path_);
  Relink(work_ / kShown, kNew, spare);
  SyncFolder(work_);
}

}  // namespace deeppipe
