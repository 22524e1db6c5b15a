// Writes the README of an export for transformers, which says what the model is and how to run it.
#pragma once

#include <optional>
#include <string>

#include "store/stored_run.h"
#include "store/transformers/target.h"
#include "store/transformers/tokenizer.h"

namespace deeppipe::transformers {

std::string ModelCard(const StoredRun& stored, const Target& target,
                      const std::optional<Tokenizer>& tokenizer);

}  // namespace deeppipe::transformers
