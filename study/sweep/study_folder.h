// Where a study keeps its results, its configs and its runs.
#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "study/sweep/points.h"

namespace deeppipe {

class StudyFolder {
 public:
  explicit StudyFolder(std::filesystem::path path) : path_(std::move(path)) {}

  const std::filesystem::path& path() const { return path_; }
  // Whoever works on the point or the trial with that key holds this folder's lock.
  std::filesystem::path RunOf(const std::string& key) const { return path_ / "runs" / key; }
  // From the study's folder.
  static std::string ConfigName(const std::string& key) { return "configs/" + key + ".txtpb"; }

  // These read the point's result if it lacks one, and list its trials with theirs. They throw
  // UserError if a result is damaged.
  void Load(const SweepPoints& swept, Point& point) const;
  void Load(StudyPoints& listed) const;
  void Load(Trial& trial) const;

  void Store(const Point& point) const;
  void Store(const Trial& trial) const;
  // Returns the file's path.
  std::filesystem::path StoreConfig(const std::string& key, const proto::Config& config) const;

 private:
  std::filesystem::path path_;
};

}  // namespace deeppipe
