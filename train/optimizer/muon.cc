#include "train/optimizer/muon.h"

namespace deeppipe {

MuonMatrices::MuonMatrices(Weights& weights, std::span<const OwnedState> owned, int64_t room_bytes,
                           Backend& backend)
    : backend_(backend), room_(backend.Allocate(room_bytes, "Muon's working memory")) {
  Parameters& parameters = weights.parameters();
  const bool rounds = parameters.precision() == DType::kBf16;
  std::map<MuonShape, std::vector<MuonMatrix>> lists;
  for (const OwnedState& state : owned) {
    for (const TensorInfo& tensor : weights.table().tensors()) {
      const int64_t place = tensor.first - state.shard.first;
      if (!tensor.muon || place < 0 || place >= state.shard.size) continue;
      lists[{static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1])}].push_back(
          {state.weights + place, parameters.gradients() + tensor.first,
           state.first_moments + place,
           rounds ? parameters.WeightsAt(tensor.first, 0).data() : nullptr, tensor.lr_scale});
    }
  }
  for (const auto& [shape, list] : lists) {
    const Buffer& copy = by_shape_[shape] =
        backend.Allocate(std::ssize(std::as_bytes(std::span(list))), "Muon's matrices");
    backend.Upload(copy.data(), list.data(), copy.size());
  }
  backend.Synchronize();
}

void MuonMatrices::QueueUpdate(const AdamScalars* scalars, float weight_decay) const {
  for (const auto& [shape, list] : by_shape_) {
    backend_.Muon({.matrices = list.As<MuonMatrix>(),
                   .count = static_cast<int>(list.size() / sizeof(MuonMatrix)),
                   .shape = shape,
                   .scalars = scalars,
                   .weight_decay = weight_decay,
                   .room = room_.span()});
  }
}

}  // namespace deeppipe
