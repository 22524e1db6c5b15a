// Reads the manifest of a prepared corpus, and replaces an old corpus with a new one in a single
// step.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "proto/corpus.pb.h"
#include "runtime/io/output_folder.h"

namespace deeppipe {

// These two throw UserError if the file is missing, damaged or of a newer version.
proto::CorpusManifest ReadCorpusManifest(const std::filesystem::path& folder);
std::string ReadCorpusSpm(const std::filesystem::path& folder,
                          const proto::CorpusManifest& manifest);

// A corpus that is being written. Nothing in its folder changes before Commit.
class CorpusDraft {
 public:
  struct Options {
    std::filesystem::path out;
    std::string_view own_spm;  // The user's model, if any. A copy in `out` is in nobody's way.
    bool overwrite = false;    // Whether a different corpus may be replaced.
  };
  // Both throw UserError.
  explicit CorpusDraft(const Options& options);
  void Commit(proto::CorpusManifest manifest, std::string_view spm_model) const;

  std::filesystem::path folder() const { return out_.Draft(); }

 private:
  OutputFolder out_;
  bool overwrite_;
  FileNames earlier_;
  bool has_own_spm_ = false;
};

}  // namespace deeppipe
