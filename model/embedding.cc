#include "model/embedding.h"

#include <cmath>

#include "model/dropout_sites.h"

namespace deeppipe {

std::vector<float> PositionTable(const ModelSpec& spec) {
  // As in fairseq, where places 0 and 1 are reserved, and an odd width's last column is 0.
  constexpr int kFirstPlace = 2;
  const int half = spec.hidden / 2;
  std::vector<float> table(static_cast<size_t>(spec.capacity) * spec.hidden);
  for (int i = 0; i < half; ++i) {
    const double frequency = std::exp(-i * std::log(10000.0) / (half - 1));
    for (int64_t row = 0; row < spec.capacity; ++row) {
      const double angle = static_cast<double>(row + kFirstPlace) * frequency;
      table[row * spec.hidden + i] = static_cast<float>(std::sin(angle));
      table[row * spec.hidden + half + i] = static_cast<float>(std::cos(angle));
    }
  }
  return table;
}

Embedding::Embedding(const ModelSpec& spec, Stack stack, TensorTable& table)
    : spec_(spec),
      stack_(stack),
      scale_(static_cast<float>(std::sqrt(spec.hidden))),
      embeddings_(table.AddInputEmbeddings(stack)) {}

void Embedding::Forward(const Pass& pass, const PartSlots& /*slots*/) const {
  const BatchSide& side = pass.batch.side(stack_);
  pass.backend.Embed({.tokens = side.tokens,
                      .positions = side.positions,
                      .table = pass.parameters.Weight(embeddings_),
                      .position_table = pass.scratch.position_table,
                      .scale = scale_,
                      .dropout = pass.DropoutAt(EmbeddingSite(stack_), spec_.dropout),
                      .out = pass.Stream(stack_)});
}

void Embedding::BackwardInput(const Pass& pass, const PartSlots& /*slots*/) const {
  const BatchSide& side = pass.batch.side(stack_);
  pass.backend.EmbedBackward({.tokens = side.tokens,
                              .rows_by_token = side.rows_by_token,
                              .scale = scale_,
                              .dropout = pass.DropoutAt(EmbeddingSite(stack_), spec_.dropout),
                              .d_out = pass.StreamGradient(stack_),
                              .d_table = pass.parameters.Gradient(embeddings_)});
}

}  // namespace deeppipe
