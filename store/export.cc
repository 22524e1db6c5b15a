#include "store/export.h"

#include "store/export_format.h"
#include "store/safetensors.h"

namespace deeppipe {

namespace fs = std::filesystem;

void ExportModel(const proto::Manifest& manifest, TensorSource read, const fs::path& folder) {
  const std::vector<ExportedTensor> tensors = ListForExport(ModelSpec::From(manifest.config()));
  CreateOutputFolder(folder);
  SafetensorsWriter out(folder / "model.safetensors", ExportedShapes(tensors));
  std::vector<float> values;
  for (const ExportedTensor& tensor : tensors) {
    values.resize(tensor.stored.size());
    read(tensor.stored, values);
    out.Append(std::as_bytes(std::span(values)));
  }
  out.Commit();
  WriteFile(folder / "config.json", ConfigJson(manifest));
  if (manifest.spm_model().empty()) {
    fs::remove(folder / "spm.model");  // An earlier export's.
  } else {
    WriteFile(folder / "spm.model", manifest.spm_model());
  }
}

}  // namespace deeppipe
