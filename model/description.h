// Answers questions about a model's sizes and arithmetic, without building all of its layers.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "model/sublayer.h"

namespace deeppipe {

// Builds the last layer of each stack, with no memory, and asks it. The other layers have the same
// branches, and need no more memory.
class ModelDescription {
 public:
  explicit ModelDescription(const ModelSpec& spec);
  ModelDescription(const ModelDescription&) = delete;
  ModelDescription& operator=(const ModelDescription&) = delete;

  // The sublayers of one layer. There are none if the model lacks the stack.
  std::span<const Sublayer> layer(Stack stack) const { return layers_[static_cast<int>(stack)]; }

  // Those of that layer's matrices that Muon updates.
  std::span<const MuonShape> muon_shapes(Stack stack) const {
    return muon_shapes_[static_cast<int>(stack)];
  }
  // The room in which a rank's Muon works.
  int64_t MuonBytes(bool on_gpu) const;

  const Extents& extents() const { return extents_; }
  // The widths of one decoder layer's caches.
  CacheWidths DecoderCacheWidths() const;
  // The multiplications and additions of training on one example, with no padding or recomputation.
  double TrainingFlops(int source_tokens, int target_tokens) const;

 private:
  ModelSpec spec_;
  std::array<std::vector<Sublayer>, 2> layers_;
  std::array<std::vector<MuonShape>, 2> muon_shapes_;
  Extents extents_;
};

inline Extents ExtentsOf(const ModelSpec& spec) { return ModelDescription(spec).extents(); }

// Counts the whole model's parameters, and shared embeddings only once.
int64_t CountParameters(const ModelSpec& spec);
// The fp32 numbers that training keeps for them, which are the weights and the moments.
int64_t CountTrainedNumbers(const ModelSpec& spec);

}  // namespace deeppipe
