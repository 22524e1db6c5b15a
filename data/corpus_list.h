// Opens the corpora that a list of folders names, as one mixture.
#pragma once

#include <string>
#include <vector>

#include "data/corpus.h"

namespace deeppipe {

// The folders between the commas, unless all of `data` names one. Throws UserError.
std::vector<std::string> FoldersOf(const std::string& data, const std::filesystem::path& base = {});

// As OpenCorpus. It also throws UserError if the corpora differ in their vocabulary or their kind.
Corpus OpenCorpora(const std::string& data, const proto::CorpusInfo* model, int window);

}  // namespace deeppipe
