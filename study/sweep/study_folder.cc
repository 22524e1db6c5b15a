#include "study/sweep/study_folder.h"

#include "runtime/error.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "study/sweep/trials.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

template <typename Result>
void Read(const fs::path& folder, const std::string& key, std::optional<Result>& result) {
  const fs::path file = folder / (key + ".txtpb");
  if (!fs::exists(file)) return;
  try {
    Result read;
    MergeTextFile(file, read);
    if (read.has_format_version()) result = std::move(read);
  } catch (const UserError& error) {
    throw UserError("{}. Delete that file to have its point done again", error.what());
  }
}

void Write(const fs::path& file, const google::protobuf::Message& message) {
  fs::create_directories(file.parent_path());
  WriteFile(file, ToText(message));
}

}  // namespace

void StudyFolder::Load(const SweepPoints& swept, Point& point) const {
  if (swept.simulates() && !point.result) Read(path_ / "points", point.key, point.result);
  ListTrials(swept, point, [&](Trial& trial) { Load(trial); });
}

void StudyFolder::Load(StudyPoints& listed) const {
  for (SweepPoints& swept : listed.sweeps) {
    for (const bool tutored : {false, true}) {
      for (Point& point : swept.points) {
        if (point.tutor.has_value() == tutored) Load(swept, point);
      }
    }
  }
}

void StudyFolder::Load(Trial& trial) const { Read(path_ / "trials", trial.key, trial.result); }

void StudyFolder::Store(const Point& point) const {
  if (!point.result) return;
  StoreConfig(point.key, point.config_used());
  Write(path_ / "points" / (point.key + ".txtpb"), *point.result);
}

void StudyFolder::Store(const Trial& trial) const {
  if (trial.result) Write(path_ / "trials" / (trial.key + ".txtpb"), *trial.result);
}

fs::path StudyFolder::StoreConfig(const std::string& key, const proto::Config& config) const {
  Write(path_ / ConfigName(key), config);
  return path_ / ConfigName(key);
}

}  // namespace deeppipe
