#include "model/description.h"

#include <algorithm>

#include "model/section.h"

namespace deeppipe {

ModelDescription::ModelDescription(const ModelSpec& spec) : spec_(spec) {
  TensorTable table(spec);
  for (const Stack stack : kStacks) {
    if (spec.depth.of(stack) == 0) continue;
    Sublayer::AddLayer(spec_, {stack, spec.depth.of(stack) - 1}, table,
                       layers_[static_cast<int>(stack)]);
  }
  for (const TensorInfo& tensor : table.tensors()) {
    if (!tensor.muon) continue;
    muon_shapes_[static_cast<int>(tensor.layer->stack)].push_back(
        {static_cast<int>(tensor.shape[0]), static_cast<int>(tensor.shape[1])});
  }
  extents_ = {.precision = spec.precision,
              .rows = spec.capacity,
              .hidden = spec.hidden,
              .widest = table.most_matrix_rows(),
              .heads = spec.heads,
              .logits = spec.WidestSlice(),
              .long_grouped_heads = spec.long_sequences && spec.head_group > 1,
              .window_slices = spec.window_slices,
              .head_width = spec.head_dim};
}

// A GPU takes small matrices together, as many as its L2 cache holds.
int64_t ModelDescription::MuonBytes(bool on_gpu) const {
  constexpr int64_t kBatchBytes = 32 << 20;
  int64_t most = 0;
  for (const Stack stack : kStacks) {
    for (const MuonShape shape : muon_shapes(stack)) {
      most = std::max({most, MuonRoom::Bytes(shape), on_gpu ? kBatchBytes : 0});
    }
  }
  return most;
}

CacheWidths ModelDescription::DecoderCacheWidths() const {
  CacheWidths widths;
  for (const Sublayer& sublayer : layer(Stack::kDecoder)) {
    widths.history += sublayer.branch().cache_widths().history;
    widths.source += sublayer.branch().cache_widths().source;
  }
  return widths;
}

double ModelDescription::TrainingFlops(int source_tokens, int target_tokens) const {
  const double source = source_tokens;
  const double target = target_tokens;
  double multiply_adds = target * spec_.hidden * spec_.vocabulary;
  for (const Stack stack : kStacks) {
    const Lengths lengths = {.own = stack == spec_.last_stack() ? target : source,
                             .source = source};
    multiply_adds += spec_.depth.of(stack) * lengths.own * spec_.hidden *
                     spec_.scheme(stack).WorkIn(0).multiply_adds;
    for (const Sublayer& sublayer : layer(stack)) {
      const Arithmetic own = sublayer.branch().ArithmeticFor(lengths);
      multiply_adds += spec_.depth.of(stack) * (own.projections + own.attention - own.masked);
    }
  }
  return 3 * 2 * multiply_adds;  // F, B and W each multiply and add.
}

namespace {

int64_t SumOverUnits(const ModelSpec& spec, int64_t (TensorTable::*count)() const) {
  int64_t total = 0;
  int64_t own = 0;
  for (int unit = 0; unit < spec.units(); ++unit) {
    if (!RepeatsTheUnitBefore(spec, unit)) {
      TensorTable table(spec);
      const Section section(spec, {unit, 1}, table);
      own = (table.*count)();
    }
    total += own;
  }
  return total;
}

}  // namespace

int64_t CountParameters(const ModelSpec& spec) {
  return SumOverUnits(spec, &TensorTable::parameter_count);
}

int64_t CountTrainedNumbers(const ModelSpec& spec) {
  return 3 * CountParameters(spec) - SumOverUnits(spec, &TensorTable::muon_count);
}

}  // namespace deeppipe
