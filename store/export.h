// Writes a checkpoint's weights as a folder that other programs can read.
#pragma once

#include <optional>

#include "runtime/io/output_folder.h"
#include "store/stored_run.h"
#include "store/transformers/folder.h"

namespace deeppipe {

// It writes for transformers if those options are given, and otherwise under torchscale's names.
// Throws UserError, and DamagedCheckpoint.
void ExportModel(StoredRun& stored, const OutputFolder& out,
                 const std::optional<transformers::FolderOptions>& for_transformers = {});

}  // namespace deeppipe
