// Applies Muon to the matrices that one rank owns, with those of one shape in one operation.
#pragma once

#include <map>
#include <vector>

#include "engine/weights.h"
#include "train/optimizer/owned_state.h"

namespace deeppipe {

// It does nothing under AdamW.
class MuonMatrices {
 public:
  MuonMatrices(Weights& weights, std::span<const OwnedState> owned, int64_t room_bytes,
               Backend& backend);

  void QueueUpdate(const AdamScalars* scalars, float weight_decay) const;

 private:
  Backend& backend_;
  std::map<MuonShape, Buffer> by_shape_;  // Each is an array of MuonMatrix.
  Buffer room_;
};

}  // namespace deeppipe
