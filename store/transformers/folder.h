// Writes a model as a folder that Hugging Face's transformers opens.
#pragma once

#include "runtime/io/output_folder.h"
#include "store/safetensors.h"
#include "store/stored_run.h"

namespace deeppipe::transformers {

// It lists what we wrote. transformers does not copy it when it saves the model elsewhere.
inline constexpr const char* kRecord = "deeppipe_export.json";

struct FolderOptions {
  FloatFormat precision = FloatFormat::kF32;
  int64_t shard_bytes = int64_t{2} << 30;  // A larger tensor has a shard to itself.
  bool own_class = false;
  std::filesystem::path tokenizer;  // A folder whose tokeniser the model is to leave with.

  bool operator==(const FolderOptions&) const = default;
};

// Writes the draft of `out`, with one tensor in memory at a time. `earlier` are the files that it
// may replace. Throws UserError.
void WriteFolder(StoredRun& stored, const FolderOptions& options, const OutputFolder& out,
                 const FileNames& earlier);

}  // namespace deeppipe::transformers
