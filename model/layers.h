// Runs several consecutive layers of one stack, and shares out the memory that they keep.
#pragma once

#include <vector>

#include "model/pass/part.h"
#include "model/sublayer.h"

namespace deeppipe {

class Layers : public Part {
 public:
  Layers(const ModelSpec& spec, Stack stack, Range layers, TensorTable& table);

  int64_t KeptBytes(Mode mode) const override;
  int64_t EntryBytes() const override { return SettledBytes(layers_.first); }
  int64_t GradientBytes() const override { return gradient_offsets_.back(); }
  int64_t WindowBytes() const override { return window_offsets_.back(); }

  void Forward(const Pass& pass, const PartSlots& slots) const override;
  void BackwardInput(const Pass& pass, const PartSlots& slots) const override;
  void BackwardWeight(const Pass& pass, const PartSlots& slots) const override;
  void Backward(const Pass& pass, const PartSlots& slots) const override;

 private:
  // Some sublayers, and the memory in which the first of them starts keeping.
  struct Run {
    Range sublayers;
    std::span<std::byte> kept;
    // These two are for all the part's sublayers.
    std::span<std::byte> window;
    std::span<std::byte> for_later_slices;
  };
  Run Whole(const PartSlots& slots) const;
  Run InScratch(const Pass& pass, const PartSlots& slots, int layer) const;

  // A sublayer's share of the memory. It is empty for a sublayer outside the run.
  std::span<std::byte> Kept(const Run& run, int sublayer) const;
  std::span<std::byte> Gradients(const PartSlots& slots, int sublayer) const;
  Sublayer::Memory MemoryOf(const Run& run, int sublayer,
                            std::span<std::byte> gradients = {}) const;
  void Prefetch(const Pass& pass, int sublayer, MemoryRange kept, MemoryRange written = {}) const;
  Parameter ParametersOf(int sublayer) const;
  int64_t InputBytes() const;
  std::span<std::byte> InputOf(const Pass& pass, int layer) const;
  int64_t SettledBytes(int layer) const;
  std::span<std::byte> KeptSettled(const Pass& pass, const PartSlots& slots) const;
  void ForwardRun(const Pass& pass, const Run& run) const;
  void BackwardRun(const Pass& pass, const Run& run) const;
  void BeginBackward(const Pass& pass, const PartSlots& slots) const;

  const ModelSpec& spec_;
  Stack stack_;
  Range layers_;
  std::vector<Sublayer> sublayers_;
  // Where each sublayer's share of a slot starts, and then the total.
  std::vector<int64_t> kept_offsets_ = {0};
  std::vector<int64_t> gradient_offsets_ = {0};
  std::vector<int64_t> later_offsets_ = {0};
  std::vector<int64_t> window_offsets_ = {0};
  std::vector<int64_t> parameter_offsets_;  // Likewise, in the flat buffers.
};

}  // namespace deeppipe
