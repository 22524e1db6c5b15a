#include "train/saving/rank_file_writer.h"

#include "runtime/error.h"
#include "store/checkpoint.h"

namespace deeppipe {

RankFileWriter::RankFileWriter(Backend& backend, const Weights& weights,
                               std::span<const OwnedState> owned)
    : backend_(backend) {
  for (const OwnedState& state : owned) {
    if (state.shard.size == 0) continue;
    sources_.push_back({state.shard,
                        {state.weights, state.first_moments, state.second_moments},
                        SlicesIn(weights.table(), state.shard.first, state.shard.size)});
  }
}

int64_t RankFileWriter::SnapshotBytes() const {
  int64_t elements = 0;
  for (const Source& source : sources_) elements += source.shard.size;
  return elements * std::ssize(kFields) * kFloatBytes;
}

bool RankFileWriter::TakeSnapshot(Buffer& snapshot) {
  try {
    if (snapshot.data() == nullptr)
      snapshot = backend_.AllocateHost(SnapshotBytes(), "a checkpoint's snapshot");
  } catch (const UserError&) {
    return false;
  }
  auto* copy = snapshot.As<float>();
  for (Source& source : sources_) {
    for (const float*& field : source.fields) {
      backend_.Download(copy, field, source.shard.size * kFloatBytes);
      field = copy;
      copy += source.shard.size;
    }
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
        const float* values =
            source.fields[static_cast<int>(field)] + slice.flat() - source.shard.first;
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
