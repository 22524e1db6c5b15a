// Writes the README of an export for transformers, which says what the model is and how to run it.
#pragma once

#include <optional>
#include <string>

#include "store/kept_files.h"
#include "store/stored_run.h"
#include "store/transformers/target.h"
#include "store/transformers/tokenizer.h"

namespace deeppipe::transformers {

// `texts` are the folder's other files.
std::string ModelCard(const StoredRun& stored, const Target& target,
                      const std::optional<Tokenizer>& tokenizer, const Texts& texts);

}  // namespace deeppipe::transformers
