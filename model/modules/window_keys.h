// Lets a slice of a window attend to the keys and values of the slices before it.
#pragma once

#include "model/pass/binder.h"
#include "model/pass/part.h"

namespace deeppipe {

// In training, each slice keeps its own keys and values in its slot, which it holds until its
// backward pass anyway. They are joined in the scratch for each pass, and the memory of the window
// has only their gradients. Evaluation has no slots, so there that memory has the keys and values.
class WindowKeys {
 public:
  // `width` is that of a row's keys and values together.
  WindowKeys(const ModelSpec& spec, int width, Binder& memory);

  // Returns the keys and values at their rows of the window. `own` has the slice's.
  Tensor Join(const Pass& pass, const Tensor& own) const;
  // The same for the backward pass.
  Tensor Rejoin(const Pass& pass, const Tensor& own) const;
  // Where the gradients of earlier slices' rows wait.
  const Tensor& gradient_sums() const { return sums_; }

 private:
  int slice_rows_;
  Tensor kept_;  // Only under recomputation, which keeps no `own`.
  Tensor cache_;
  Tensor sums_;
};

}  // namespace deeppipe
