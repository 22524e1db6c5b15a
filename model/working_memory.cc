#include "model/working_memory.h"

#include <algorithm>

#include "model/description.h"
#include "model/spec/positions.h"

namespace deeppipe {

Scratch BindScratch(Arena& arena, const ModelSpec& spec, const ScratchOptions& options) {
  const auto take = [&](DType dtype) { return arena.Take(dtype, spec.capacity, spec.hidden); };
  const auto take_bytes = [&](int64_t bytes) {
    return std::span(arena.TakeBytes(bytes), static_cast<size_t>(bytes));
  };
  int planes = 0;
  for (const Stack stack : kStacks) {
    const ResidualScheme& scheme = spec.scheme(stack);
    if (scheme.is_wide())
      planes = std::max(planes, scheme.WidthBefore(spec.depth.of(stack)).planes);
  }
  const auto take_flow = [&](DType memory) {
    const Tensor stream = take(DType::kF32);
    const int width = std::max(spec.depth.has_both() ? spec.hidden : 0, kLogitSumsWidth);
    std::byte* rest = arena.Take(DType::kF32, spec.capacity, width).data;
    const auto view = [&](DType dtype, int cols) {
      return Tensor::Dense(rest, dtype, spec.capacity, cols);
    };
    return Flow{stream, spec.depth.has_both() ? view(memory, spec.hidden) : Tensor{},
                view(DType::kF32, kLogitSumsWidth), take_bytes(spec.PlaneBytes(planes))};
  };

  const ModelDescription model(spec);
  ByLifetime<int64_t> most;
  for (const Stack stack : kStacks) {
    int64_t layer_bytes = 0;
    for (const Sublayer& sublayer : model.layer(stack)) {
      layer_bytes += sublayer.bytes().from_forward;
      most.from_backward = std::max(most.from_backward, sublayer.bytes().from_backward);
      most.within_pass = std::max(most.within_pass, sublayer.bytes().within_pass);
    }
    most.from_forward = std::max(most.from_forward, layer_bytes);
  }

  Scratch scratch;
  scratch.flow = take_flow(spec.precision);
  scratch.branch_output = take(spec.precision);
  scratch.layer_kept = take_bytes(most.from_forward);
  // In fp32, exponentials overwrite their own logits.
  const bool in_place = options.backward && spec.precision == DType::kF32;
  const int tokens = spec.WidestSlice();
  if (!in_place) scratch.logits = arena.Take(DType::kF32, options.logit_rows, tokens);
  scratch.losses = arena.Take(DType::kF32, spec.capacity, 2);
  scratch.position_table = arena.Take(DType::kF32, spec.window_rows(), PositionWidth(spec));
  scratch.within_pass = take_bytes(most.within_pass);
  if (!options.backward) return scratch;

  scratch.d_flow = take_flow(DType::kF32);
  if (spec.sliced()) {
    scratch.joined_keys =
        arena.Take(spec.precision, spec.window_rows(), model.DecoderCacheWidths().history);
  }
  scratch.sublayer_gradients = take_bytes(most.from_backward);
  const int rows = options.last_slices * options.logit_rows;
  scratch.exponentials = arena.Take(spec.precision, rows, tokens);
  scratch.shifts = arena.Take(DType::kF32, rows, 1);
  if (in_place) scratch.logits = scratch.exponentials.Rows(0, options.logit_rows);
  return scratch;
}

// Enough for the longest search, and for a batch full of usual ones if the whole model's cache
// stays small.
CacheRows MostCacheRows(const ModelSpec& spec, int beam, int longest) {
  constexpr int64_t kSmallBytes = int64_t{1} << 30;
  const int64_t row_bytes = ModelDescription(spec).DecoderCacheWidths().history *
                            SizeOf(spec.precision) * spec.depth.decoder;
  const int64_t usual = std::min(kSmallBytes / row_bytes, int64_t{3} * beam * spec.capacity);
  return {static_cast<int>(std::max(int64_t{beam} * longest, usual)), spec.capacity};
}

std::vector<LayerCache> BindCaches(Arena& arena, const ModelSpec& spec, CacheRows rows,
                                   FunctionRef<bool(int layer)> wanted) {
  std::vector<LayerCache> caches(spec.depth.decoder);
  const CacheWidths widths = ModelDescription(spec).DecoderCacheWidths();
  for (int layer = 0; layer < spec.depth.decoder; ++layer) {
    if (!wanted(layer)) continue;
    caches[layer] = {arena.Take(spec.precision, rows.history, widths.history),
                     arena.Take(spec.precision, rows.source, widths.source)};
  }
  return caches;
}

}  // namespace deeppipe
