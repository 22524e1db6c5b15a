#include "train/saving/rank_file_writer.h"

#include <utility>

#include "runtime/error.h"
#include "store/checkpoint.h"

namespace deeppipe {

RankFileWriter::RankFileWriter(Backend& backend, const Weights& weights,
                               std::span<const OwnedState> owned, bool has_moments)
    : backend_(backend), has_moments_(has_moments) {
  for (const OwnedState& state : owned) {
    if (state.shard.size == 0) continue;
    sources_.push_back({state, SlicesIn(weights.table(), state.shard.first, state.shard.size)});
  }
}

int64_t RankFileWriter::SnapshotBytes() const {
  int64_t elements = 0;
  for (const Source& source : sources_) {
    elements += 2 * source.state.shard.size + source.state.second_size;
  }
  return elements * kFloatBytes;
}

bool RankFileWriter::TakeSnapshot(Buffer& snapshot) {
  try {
    if (snapshot.data() == nullptr)
      snapshot = backend_.AllocateHost(SnapshotBytes(), "a checkpoint's snapshot");
  } catch (const UserError&) {
    return false;
  }
  auto* copy = snapshot.As<float>();
  const auto move = [&](float*& field, int64_t size) {
    backend_.Download(copy, field, size * kFloatBytes);
    field = std::exchange(copy, copy + size);
  };
  for (Source& source : sources_) {
    OwnedState& state = source.state;
    move(state.weights, state.shard.size);
    move(state.first_moments, state.shard.size);
    move(state.second_moments, state.second_size);
  }
  backend_.Synchronize();
  on_host_ = true;
  return true;
}

proto::RankFile RankFileWriter::Write(const std::filesystem::path& file) const {
  const bool staged = !on_host_;
  std::vector<float> staging(staged ? kMaxSliceElements : 0);
  RankFile out(file);
  for (const Source& source : sources_) {
    for (const TensorSlice& slice : source.slices) {
      out.Append(slice.tensor->name, slice.first, [&](Field field) {
        const float* values = source.state.FieldsOf(slice)[static_cast<int>(field)];
        if (values == nullptr || (field != Field::kWeights && !has_moments_))
          return std::span<const float>();
        if (staged) {
          backend_.Download(staging.data(), values, slice.count * kFloatBytes);
          backend_.Synchronize();
          values = staging.data();
        }
        return std::span(values, slice.count);
      });
    }
  }
  return out.Commit();
}

}  // namespace deeppipe
