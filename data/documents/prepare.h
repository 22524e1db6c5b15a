// Makes a prepared corpus of documents, from their text or from files of tokens.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/documents/token_reader.h"
#include "data/prepare/prepare.h"

namespace deeppipe {

struct DocumentReport {
  std::string subset;
  int64_t files = 0;
  int64_t documents = 0;
  int64_t tokens = 0;  // With each document's end of sentence.
  int64_t unscored = 0;
  int64_t longest = 0;
  int64_t empty = 0;
  int64_t in_training = 0;  // Of the validation documents.
  int64_t bytes = 0;        // Of the text that has a loss, or 0 if that is not known.
  // The rest are counted only in text.
  int64_t markers = 0;
  int64_t replacements = 0;
  int64_t unknown = 0;
};

struct PreparedDocuments {
  proto::CorpusInfo info;
  std::vector<DocumentReport> reports;
};

// It reads token files if `tokens` is given, and otherwise text. The options' `train` and `valid`
// are lists of files and folders. Throws UserError.
PreparedDocuments PrepareDocuments(const PrepareOptions& options,
                                   const std::optional<TokenOptions>& tokens,
                                   FunctionRef<void(const std::string&)> tell);

std::string FormatReport(const DocumentReport& report);

}  // namespace deeppipe
