#include "store/export.h"

#include "store/export_format.h"
#include "store/safetensors.h"

namespace deeppipe {

namespace {

void WriteForTorchscale(StoredRun& stored, const OutputFolder& out, const FileNames& earlier) {
  const proto::Manifest& manifest = stored.manifest();
  // Even a model without a vocabulary must not come to stand beside another's.
  out.RequireFree({kExportedWeights, kExportedConfig, kExportedVocabulary}, earlier);

  const std::vector<ExportedTensor> tensors = ListForExport(ModelSpec::From(manifest.config()));
  SafetensorsWriter weights(out.Draft() / kExportedWeights, ExportedShapes(tensors));
  std::vector<float> values;
  for (const ExportedTensor& tensor : tensors) {
    values.resize(tensor.stored.size());
    stored.ReadWeights(tensor.stored, values);
    weights.Append(std::as_bytes(std::span(values)));
  }
  weights.Commit();
  WriteFile(out.Draft() / kExportedConfig, ConfigJson(manifest));
  if (!manifest.spm_model().empty())
    WriteFile(out.Draft() / kExportedVocabulary, manifest.spm_model());
}

}  // namespace

void ExportModel(StoredRun& stored, const OutputFolder& out,
                 const std::optional<transformers::FolderOptions>& for_transformers) {
  FileNames earlier = FilesOfExport(out.path());
  earlier.merge(transformers::FilesOfFolder(out.path()));
  if (for_transformers) {
    transformers::WriteFolder(stored, *for_transformers, out, earlier);
  } else {
    WriteForTorchscale(stored, out, earlier);
  }
  out.Commit(earlier);
}

}  // namespace deeppipe
