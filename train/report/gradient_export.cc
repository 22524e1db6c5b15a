#include "train/report/gradient_export.h"

#include <map>
#include <optional>
#include <system_error>

#include "engine/messages.h"
#include "store/export_format.h"
#include "store/tensor_slices.h"

namespace deeppipe {

void ExportGradients(RankContext rank, const ModelSpec& spec, const Weights& weights,
                     std::span<const OwnedState> owned, const std::filesystem::path& file) {
  std::multimap<std::string_view, TensorSlice> own;
  for (const OwnedState& state : owned) {
    if (!state.original) continue;
    for (const TensorSlice& slice :
         SlicesIn(weights.table(), state.shard.first, state.shard.size)) {
      own.emplace(slice.tensor->name, slice);
    }
  }
  const std::vector<ExportedTensor> tensors = ListForExport(spec);
  std::optional<SafetensorsWriter> out;
  // The other ranks go on sending, and the run goes on training, whatever becomes of the file.
  const auto attempt = [&](FunctionRef<void()> write) {
    try {
      write();
    } catch (const std::system_error& error) {
      out.reset();
      Warn(rank.world, "{}", error.what());
    }
  };
  if (rank.world.is_coordinator())
    attempt([&] { out.emplace(file, ExportedShapes(tensors), kGradientsMark); });
  for (const ExportedTensor& tensor : tensors) {
    std::string bytes;
    for (auto [entry, end] = own.equal_range(tensor.stored.name); entry != end; ++entry) {
      const size_t before = bytes.size();
      const int64_t count = entry->second.count * kFloatBytes;
      bytes.resize(before + count);
      rank.backend.Download(&bytes[before], weights.parameters().gradients() + entry->second.flat(),
                            count);
      rank.backend.Synchronize();
    }
    // Replicas own a tensor's parts in their own order.
    for (const std::string& part : rank.Gather(bytes, "the gradients to export")) {
      if (out) attempt([&] { out->Append(std::as_bytes(std::span(part))); });
    }
  }
  if (out) attempt([&] { out->Commit(); });
}

}  // namespace deeppipe
