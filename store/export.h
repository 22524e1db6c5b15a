// Writes a stored model as a folder that other programs can read.
#pragma once

#include "runtime/io/output_folder.h"
#include "store/stored_run.h"

namespace deeppipe {

// Writes model.safetensors, config.json and spm.model, holding one tensor at a time. They replace
// an earlier export's. Throws UserError if other files have those names.
void ExportModel(StoredRun& stored, const OutputFolder& out);

}  // namespace deeppipe
