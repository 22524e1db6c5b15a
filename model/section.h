// A range of the model's units, as ModelSpec counts them. Each pipeline stage is one section.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "model/layers.h"
#include "model/pass/part.h"

namespace deeppipe {

// In an encoder-decoder, the junction and the decoder's embedding belong to the unit of the
// decoder's first layer. A wide stream starts in its stack's first layer, and ends in the last.
class Section : public Part {
 public:
  Section(const ModelSpec& spec, Range units, TensorTable& table);

  int64_t KeptBytes(Mode mode) const override;
  int64_t EntryBytes() const override { return parts_.front()->EntryBytes(); }
  int64_t GradientBytes() const override;
  int64_t WindowBytes() const override;

  void Forward(const Pass& pass, const PartSlots& slots) const override;
  void BackwardInput(const Pass& pass, const PartSlots& slots) const override;
  void BackwardWeight(const Pass& pass, const PartSlots& slots) const override;
  void Backward(const Pass& pass, const PartSlots& slots) const override;

 private:
  PartSlots SlotsOf(size_t part, Mode mode, const PartSlots& slots) const;

  bool receives_memory_;
  size_t encoder_parts_ = 0;  // With the junction.
  std::vector<std::unique_ptr<Part>> parts_;
};

enum class Heading : uint8_t { kForward, kBackward };

// The pieces of the flow that enter a unit, or of its gradient. A message has them end to end.
std::array<std::span<std::byte>, 2> FlowInto(const ModelSpec& spec, int unit, Heading heading,
                                             const Flow& flow);
int64_t FlowBytesInto(const ModelSpec& spec, int unit, Heading heading);
// The front of the flow that no later layer of the stack changes. In training, a section that ends
// before the unit keeps those bytes after all its others.
int64_t SettledBytesInto(const ModelSpec& spec, int unit);

// Whether a unit has the same tensors and the same costs as the one before it.
bool RepeatsTheUnitBefore(const ModelSpec& spec, int unit);

// The tensors of the whole model.
TensorTable WholeTable(const ModelSpec& spec);

}  // namespace deeppipe
