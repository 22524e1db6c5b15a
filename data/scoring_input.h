// Reads the text that `score` is given.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "data/examples.h"
#include "proto/corpus.pb.h"

namespace deeppipe {

struct ScoringFiles {
  std::filesystem::path source;  // Empty for a one-language model.
  std::filesystem::path target;
  std::string target_language;  // From --to. It may be empty if the model has only one.
  bool has_ids = false;         // Whether `target` has token ids in place of text.
};

// One example per line, cleaned as the model's corpus was; no line is dropped. A line with fewer
// than two ids has an empty target. Throws UserError.
std::unique_ptr<Examples> ReadScoringInput(const ScoringFiles& files, const proto::CorpusInfo& info,
                                           const std::string& spm_model);

}  // namespace deeppipe
