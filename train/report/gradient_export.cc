#include "train/report/gradient_export.h"

#include <cstring>
#include <map>
#include <optional>
#include <system_error>

#include "engine/messages.h"
#include "store/export_format.h"
#include "store/tensor_slices.h"

namespace deeppipe {
namespace {

using SlicesByName = std::multimap<std::string_view, TensorSlice>;

// It comes before each piece of a tensor that a rank sends.
struct PieceHeader {
  int64_t first;
  int64_t count;
};

std::string OwnPieces(Backend& backend, const Weights& weights, const SlicesByName& own,
                      std::string_view name) {
  std::string bytes;
  for (auto [entry, end] = own.equal_range(name); entry != end; ++entry) {
    const TensorSlice& slice = entry->second;
    const PieceHeader header = {slice.first, slice.count};
    bytes.append(reinterpret_cast<const char*>(&header), sizeof(header));
    const size_t before = bytes.size();
    bytes.resize(before + slice.count * kFloatBytes);
    backend.Download(&bytes[before], weights.parameters().gradients() + slice.flat(),
                     slice.count * kFloatBytes);
    backend.Synchronize();
  }
  return bytes;
}

std::vector<float> Join(const std::vector<std::string>& by_rank, int64_t size) {
  std::vector<float> values(size);
  for (std::string_view rest : by_rank) {
    while (!rest.empty()) {
      PieceHeader header = {};
      std::memcpy(&header, rest.data(), sizeof(header));
      std::memcpy(&values[header.first], &rest[sizeof(header)], header.count * kFloatBytes);
      rest.remove_prefix(sizeof(header) + header.count * kFloatBytes);
    }
  }
  return values;
}

}  // namespace

void ExportGradients(RankContext rank, const ModelSpec& spec, const Weights& weights,
                     std::span<const OwnedState> owned, const std::filesystem::path& file) {
  SlicesByName own;
  for (const OwnedState& state : owned) {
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
    const std::vector<std::string> pieces = rank.world.Gather(
        OwnPieces(rank.backend, weights, own, tensor.stored.name), "the gradients to export");
    if (!out) continue;
    const std::vector<float> values = Join(pieces, tensor.stored.size());
    attempt([&] { out->Append(std::as_bytes(std::span(values))); });
  }
  if (out) attempt([&] { out->Commit(); });
}

}  // namespace deeppipe
