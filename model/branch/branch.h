// The interface of a branch, which is the function f that a sublayer adds to the residual stream.
#pragma once

#include <utility>

#include "model/pass/binder.h"
#include "model/pass/part.h"
#include "model/pass/sublayer_place.h"

namespace deeppipe {

// The tokens of one example.
struct Lengths {
  double own = 0;     // In the branch's stack.
  double source = 0;  // In the encoder.
};

// The multiply-adds of one forward pass.
struct Arithmetic {
  double projections = 0;
  double attention = 0;  // Of every query with every key.
  double masked = 0;     // The part of `attention` that a causal mask makes needless.
};

// The columns that a branch needs in each of a decoder layer's caches.
struct CacheWidths {
  int history = 0;
  int source = 0;
};

// Runs the halves of a backward pass that are wanted now. A branch writes its backward pass once,
// and hands each piece of it to Input (for B) or to Weight (for W).
class Halves {
 public:
  enum class Wanted : uint8_t { kInput, kWeight, kBoth };
  Halves(Backend& backend, Wanted wanted) : backend_(backend), wanted_(wanted) {}

  void Input(FunctionRef<void()> operations) const {
    if (wanted_ != Wanted::kWeight) operations();
  }
  // These may run beside all the pieces that follow, which must not write what they read.
  void Weight(FunctionRef<void()> operations) {
    if (wanted_ == Wanted::kInput) return;
    // With no B to run beside, a GPU's two queues share the pieces of W.
    const bool beside = wanted_ == Wanted::kBoth || std::exchange(first_, false);
    beside ? backend_.Beside(operations) : operations();
  }

 private:
  Backend& backend_;
  Wanted wanted_;
  bool first_ = true;
};

struct BranchGradients {
  Tensor input;             // The forward pass's operand, or the same within its rounding.
  Tensor d_output;          // An operand.
  Tensor d_input;           // In fp32. It is set only for B.
  bool accumulate = false;  // Whether to add into `d_input`.
};

// A branch's constructor adds its parameters to the table of its SublayerPlace.
class Branch {
 public:
  virtual ~Branch() = default;

  virtual Arithmetic ArithmeticFor(Lengths lengths) const = 0;
  virtual CacheWidths cache_widths() const { return {}; }
  // Takes from `memory` exactly what the two passes take.
  virtual void Reserve(Binder& memory) const = 0;
  // The gradient of the bias in its output, which the residual scheme adds into.
  virtual Tensor OutputBiasGradient(const Pass& pass) const = 0;

  // `input` and `output` are operands as wide as the stream.
  virtual void Forward(const Pass& pass, Binder& memory, const Tensor& input,
                       const Tensor& output) const = 0;
  virtual void Backward(const Pass& pass, Binder& memory, const BranchGradients& gradients,
                        Halves& halves) const = 0;
};

}  // namespace deeppipe
