#include "model/modules/window_keys.h"

#include <algorithm>

namespace deeppipe {

WindowKeys::WindowKeys(const ModelSpec& spec, int width, Binder& memory)
    : slice_rows_(spec.capacity) {
  if (!spec.sliced()) return;
  kept_ = memory.Operand(Lifetime::kForLaterSlices, width);
  cache_ = Tensor::Dense(nullptr, spec.precision, spec.window_rows(), width);
  sums_ = Tensor::Dense(nullptr, DType::kF32, spec.window_rows() - spec.capacity, width);
  cache_.data = sums_.data =
      memory.Bytes(Lifetime::kOverWindow, std::max(cache_.bytes(), sums_.bytes())).data();
}

Tensor WindowKeys::Join(const Pass& pass, const Tensor& own) const {
  JoinKeysArgs args = {.batch = pass.batch.header,
                       .keys = pass.batch.keys,
                       .slice_rows = slice_rows_,
                       .own = own,
                       .joined = cache_};
  if (pass.mode != Mode::kEvaluate) {
    args.kept = pass.mode == Mode::kRecompute ? kept_ : own;
    args.slots = pass.window_slots;
    args.joined = pass.scratch.joined_keys;
  }
  pass.backend.JoinKeys(args);
  return args.joined;
}

// Under recomputation, the layer's forward pass has only just run.
Tensor WindowKeys::Rejoin(const Pass& pass, const Tensor& own) const {
  return pass.mode == Mode::kRecompute ? pass.scratch.joined_keys : Join(pass, own);
}

}  // namespace deeppipe
