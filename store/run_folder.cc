#include "store/run_folder.h"

#include <fstream>
#include <string>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/console.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "store/checkpoint.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.txtpb";

// A stored config has every default written out, in our own layout.
bool IsStoredConfig(const fs::path& file) {
  constexpr int64_t kMostBytes = 16 << 20;
  try {
    const std::string text = ReadFile(file, kMostBytes);
    proto::Config config;
    MergeText(text, file, config);
    return config.has_format_version() && config.optimizer().has_eps() && ToText(config) == text;
  } catch (const UserError&) {
    return false;
  }
}

// A run that has not saved yet is known by its other files.
bool HoldsRun(const fs::path& folder) {
  if (!ListCheckpoints(folder).empty()) return true;
  std::string step;
  std::getline(std::ifstream(folder / "metrics.jsonl"), step);
  return IsStoredConfig(folder / kConfig) &&
         (step.empty() || step.find("\"bubble\":") != std::string::npos);
}

}  // namespace

FileNames RunFolder::Files() { return {kConfig, "metrics.jsonl", "probes.jsonl"}; }

RunFolder::RunFolder(fs::path path) : out_(std::move(path)) {
  if (HoldsRun(out_.path())) return;
  FileNames names = Files();
  for (const std::string& log : FilesMatching(out_.path() / "logs", R"(rank-\d+\.log)")) {
    // A link or a pipe is the user's way to send the log elsewhere.
    if (fs::is_regular_file(fs::symlink_status(out_.path() / "logs" / log)))
      names.insert("logs/" + log);
  }
  out_.RequireFree(names);
}

void RunFolder::Tidy(std::span<const fs::path> damaged) const {
  const fs::path checkpoints = out_.path() / "checkpoints";
  for (const std::string& name : FilesMatching(checkpoints, R"(step-\d{8,18}\.partial)")) {
    fs::remove_all(checkpoints / name);
  }
  for (const fs::path& checkpoint : damaged) SetAside(checkpoint);
}

void RunFolder::StoreConfig(const proto::Config& config) const {
  const fs::path file = out_.path() / kConfig;
  if (fs::exists(file) && !IsStoredConfig(file)) {
    fs::path aside = file;
    while (fs::exists(aside)) aside += ".edited";
    fs::copy_file(file, Draft() / aside.filename());
    PrintToStderr("note: {} was edited, and that version is now {}\n", file.string(),
                  aside.string());
  }
  CreateOutputFolder(out_.path() / "checkpoints");
  WriteFile(Draft() / kConfig, ToText(config));
  out_.Commit({kConfig});
}

}  // namespace deeppipe
