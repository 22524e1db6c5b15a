#include "store/export.h"

#include "model/config.h"
#include "store/export_format.h"
#include "store/file_record.h"
#include "store/kept_files.h"
#include "store/safetensors.h"

namespace deeppipe {

namespace {

void WriteForTorchscale(StoredRun& stored, const OutputFolder& out, const FileNames& earlier) {
  const proto::Manifest& manifest = stored.manifest();
  // Even a model without a vocabulary must not come to stand beside another's.
  FileNames names = {kExportedWeights, kExportedConfig, kExportedVocabulary};
  Texts texts = KeptTexts(manifest, kOriginalConfig);
  if (!manifest.spm_model().empty()) texts[kExportedVocabulary] = manifest.spm_model();
  for (const auto& [name, text] : texts) names.insert(name);
  out.RequireFree(names, earlier);

  const std::vector<ExportedTensor> tensors = ListForExport(SpecOf(manifest.config()));
  SafetensorsWriter weights(out.Draft() / kExportedWeights, ExportedShapes(tensors));
  std::vector<float> values;
  for (const ExportedTensor& tensor : tensors) {
    values.resize(tensor.stored.size());
    stored.ReadWeights(tensor.stored, values);
    weights.Append(std::as_bytes(std::span(values)));
  }
  weights.Commit();
  for (const auto& [name, text] : texts) WriteFile(out.Draft() / name, text);
  WriteRecord(out, kExportedConfig, ConfigJson(manifest));
}

}  // namespace

void ExportModel(StoredRun& stored, const OutputFolder& out,
                 const std::optional<transformers::FolderOptions>& for_transformers) {
  FileNames earlier = UnchangedFiles(out.path(), kExportedConfig);
  earlier.merge(UnchangedFiles(out.path(), transformers::kRecord));
  // Other weights must neither be lost, nor lose their index, nor come to stand beside these.
  out.RequireFree(FilesMatching(out.path(), R"(model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)"),
                  earlier);
  if (for_transformers) {
    transformers::WriteFolder(stored, *for_transformers, out, earlier);
  } else {
    WriteForTorchscale(stored, out, earlier);
  }
  out.Commit(earlier);
}

}  // namespace deeppipe
