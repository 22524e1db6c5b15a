#include "model/scratch.h"

#include <algorithm>

#include "model/description.h"

namespace deeppipe {

Scratch Scratch::Bind(Arena& arena, const ModelSpec& spec, const ScratchOptions& options) {
  const auto take = [&](DType dtype) { return arena.Take(dtype, spec.capacity, spec.hidden); };
  const auto take_flow = [&] {
    return Flow{take(DType::kF32), spec.depth.has_both() ? take(DType::kF32) : Tensor{}};
  };
  const auto take_bytes = [&](int64_t bytes) {
    return std::span(arena.TakeBytes(bytes), static_cast<size_t>(bytes));
  };

  const ModelDescription model(spec);
  ByLifetime<int64_t> most;
  for (const Stack stack : kStacks) {
    int64_t layer_bytes = 0;
    for (const Sublayer& sublayer : model.layer(stack)) {
      layer_bytes += sublayer.bytes().from_forward;
      most.from_backward = std::max(most.from_backward, sublayer.bytes().from_backward);
      most.during_backward = std::max(most.during_backward, sublayer.bytes().during_backward);
    }
    most.from_forward = std::max(most.from_forward, layer_bytes);
  }

  Scratch scratch;
  scratch.flow = take_flow();
  scratch.branch_output = take(spec.precision);
  scratch.layer_kept = take_bytes(most.from_forward);
  scratch.logits = arena.Take(DType::kF32, options.logit_rows, spec.vocabulary);
  scratch.losses = arena.Take(DType::kF32, spec.capacity, 2);
  scratch.position_table = take(DType::kF32);
  if (!options.backward) return scratch;

  scratch.d_flow = take_flow();
  scratch.during_backward = take_bytes(most.during_backward);
  scratch.sublayer_gradients = take_bytes(most.from_backward);
  scratch.d_logits = spec.precision == DType::kF32
                         ? scratch.logits
                         : arena.Take(spec.precision, options.logit_rows, spec.vocabulary);
  return scratch;
}

}  // namespace deeppipe
