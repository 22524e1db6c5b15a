#include "train/saving/restore.h"

#include <vector>

#include "store/tensor_slices.h"

namespace deeppipe {

void LoadState(CheckpointReader& checkpoint, Backend& backend, Weights& weights,
               Optimizer& optimizer) {
  std::vector<float> values;
  // `to` is where the first of the elements goes.
  const auto load = [&](Field field, const Shard& elements, float* to) {
    for (const TensorSlice& slice : SlicesIn(weights.table(), elements.first, elements.size)) {
      values.resize(slice.count);
      checkpoint.Read(slice.tensor->name, field, slice.first, values);
      backend.Upload(to + slice.flat() - elements.first, values.data(), slice.count * kFloatBytes);
      backend.Synchronize();
    }
  };
  weights.Set([&](const TensorInfo& tensor, std::span<float> all) {
    checkpoint.Read(tensor.name, Field::kWeights, tensor.offset, all);
  });
  for (const OwnedState& state : optimizer.owned()) {
    load(Field::kFirstMoments, state.shard, state.first_moments);
    load(Field::kSecondMoments, state.shard, state.second_moments);
  }
}

}  // namespace deeppipe
