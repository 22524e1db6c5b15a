#include "train/saving/restore.h"

#include <vector>

#include "store/tensor_slices.h"

namespace deeppipe {

void LoadState(CheckpointReader& checkpoint, Backend& backend, Weights& weights,
               Optimizer& optimizer) {
  weights.Set([&](const TensorInfo& tensor, std::span<float> all) {
    checkpoint.Read(tensor.name, Field::kWeights, tensor.offset, all);
  });
  std::vector<float> values;
  for (const OwnedState& state : optimizer.owned()) {
    for (const TensorSlice& slice :
         SlicesIn(weights.table(), state.shard.first, state.shard.size)) {
      values.resize(slice.count);
      for (const Field field : {Field::kFirstMoments, Field::kSecondMoments}) {
        float* to = state.FieldsOf(slice)[static_cast<int>(field)];
        if (to == nullptr) continue;
        checkpoint.Read(slice.tensor->name, field, slice.first, values);
        backend.Upload(to, values.data(), slice.count * kFloatBytes);
        backend.Synchronize();
      }
    }
  }
}

}  // namespace deeppipe
