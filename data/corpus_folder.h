// Reads the manifest of a prepared corpus, and replaces an old corpus with a new one in a single
// step.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "proto/corpus.pb.h"

namespace deeppipe {

// These two throw UserError if the file is missing, damaged or of a newer version.
proto::CorpusManifest ReadCorpusManifest(const std::filesystem::path& folder);
std::string ReadCorpusSpm(const std::filesystem::path& folder,
                          const proto::CorpusManifest& manifest);

// A hidden folder in which a corpus is written. Nothing in `out` changes before Commit, which
// replaces an earlier corpus and leaves other files alone.
class CorpusDraft {
 public:
  // `own_spm` is the user's model, if any: a copy of it in `out` is in nobody's way.
  CorpusDraft(const std::filesystem::path& out, std::string_view own_spm);
  ~CorpusDraft();
  CorpusDraft(const CorpusDraft&) = delete;
  CorpusDraft& operator=(const CorpusDraft&) = delete;

  const std::filesystem::path& folder() const { return draft_; }
  void Commit(proto::CorpusManifest manifest, std::string_view spm_model);

 private:
  void MoveIntoExistingFolder(const proto::CorpusManifest& manifest) const;

  std::filesystem::path out_;
  std::filesystem::path draft_;
  int lock_ = -1;
};

}  // namespace deeppipe
