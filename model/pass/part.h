// The interface that each part of the model implements. A part has a forward pass (F), and a
// backward pass in two halves, which compute the gradient of its input (B) and of its weights (W).
#pragma once

#include <cstdint>
#include <span>

#include "model/parameters/parameters.h"
#include "model/pass/batch.h"
#include "model/pass/scratch.h"
#include "model/spec/spec.h"
#include "runtime/backend.h"

namespace deeppipe {

struct Decoding;
class Observer;

enum class Mode : uint8_t {
  kTrain,      // Keep what the backward pass needs.
  kRecompute,  // Keep each layer's input, and run the layer again in the backward pass.
  kEvaluate,   // Keep nothing, and drop nothing out.
};

// A part's share of its stage's slots.
struct PartSlots {
  std::span<std::byte> kept;       // From F until W ends.
  std::span<std::byte> gradients;  // From B until W ends.
  std::span<std::byte> window;     // No slot, but the stage's own, which a window's slices share.
};

// One micro-batch on its way through some parts. They transform the scratch's flow in place.
struct Pass {
  Backend& backend;
  const Parameters& parameters;
  const Scratch& scratch;
  Mode mode;
  Batch batch;
  Tensor memory;             // The encoder's output as an operand, kept until W ends.
  FunctionRef<void()> poll;  // Called between sublayers.
  // These two are optional, and for Mode::kEvaluate only.
  const Decoding* decoding = nullptr;
  Observer* observer = nullptr;
  // In training on slices, the address of the activation slot of each of the window's.
  const intptr_t* window_slots = nullptr;

  // The rows of a capacity-sized tensor that a stack computes.
  Tensor RowsOf(const Tensor& tensor, Stack stack) const {
    return tensor.Rows(0, batch.side(stack).rows);
  }
  Tensor Stream(Stack stack) const { return RowsOf(scratch.flow.stream, stack); }
  Tensor StreamGradient(Stack stack) const { return RowsOf(scratch.d_flow.stream, stack); }

  // Where a part no larger than a layer writes what training would keep.
  std::span<std::byte> KeptOrScratch(const PartSlots& slots) const {
    return mode == Mode::kEvaluate ? scratch.layer_kept : slots.kept;
  }

  Dropout DropoutAt(uint32_t site, double rate) const {
    return mode == Mode::kEvaluate ? Dropout{} : Dropout::WithRate(rate, batch.header, site);
  }
};

// There is no autograd: each part has its own backward pass, in two halves.
class Part {
 public:
  virtual ~Part() = default;

  virtual int64_t KeptBytes(Mode /*mode*/) const { return 0; }
  // Those of them that it would not keep if a stage had the layers before it too.
  virtual int64_t EntryBytes() const { return 0; }
  virtual int64_t GradientBytes() const { return 0; }
  virtual int64_t WindowBytes() const { return 0; }

  virtual void Forward(const Pass& pass, const PartSlots& slots) const = 0;
  // B: the gradient of the flow, and of biases, gains, gates and look-ups.
  virtual void BackwardInput(const Pass& pass, const PartSlots& slots) const = 0;
  // W: the gradient of the matrices, unless that would need more memory than B keeps.
  virtual void BackwardWeight(const Pass& /*pass*/, const PartSlots& /*slots*/) const {}
  // Both halves, with no gradient slot. It is the only backward pass of Mode::kRecompute.
  virtual void Backward(const Pass& pass, const PartSlots& slots) const {
    BackwardInput(pass, slots);
  }
};

}  // namespace deeppipe
