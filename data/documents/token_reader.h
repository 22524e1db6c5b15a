// Reads the token files of other trainers. docs/documents.md lists the formats.
#pragma once

#include <filesystem>

#include "data/documents/document_writer.h"

namespace deeppipe {

struct TokenOptions {
  int vocab_size = 0;
  int32_t eos = 0;
  int bare_bytes = 0;    // Of a token in a file without a header. With 0, such a file is refused.
  bool add_eos = false;  // Whether files without an index may lack the end of sentence.
};

// Whether a folder's file is one to read. Of a Megatron pair, that is the index.
bool IsTokenFile(const std::filesystem::path& path);

struct CopiedTokens {
  bool has_ends = true;  // Whether it says where a document ends, by an index or by an id.
  bool may_be_turns = false;
  int64_t text_bytes = 0;  // Of what has a loss, if its header says.
};

// A Megatron pair must be named by its index. Throws UserError, which names the place at fault.
CopiedTokens CopyTokens(const std::filesystem::path& path, const TokenOptions& options,
                        DocumentWriter& to);

}  // namespace deeppipe
