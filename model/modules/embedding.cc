#include "model/modules/embedding.h"

#include <cmath>

#include "model/spec/dropout_sites.h"

namespace deeppipe {

Embedding::Embedding(const ModelSpec& spec, Stack stack, TensorTable& table)
    : spec_(spec),
      stack_(stack),
      scale_(spec.block.scales_embeddings ? static_cast<float>(std::sqrt(spec.hidden)) : 1),
      embeddings_(table.AddInputEmbeddings(stack)) {}

void Embedding::Forward(const Pass& pass, const PartSlots& /*slots*/) const {
  const BatchSide& side = pass.batch.side(stack_);
  pass.backend.Embed({.tokens = side.tokens,
                      .positions = side.positions,
                      .table = pass.parameters.Operand(embeddings_),
                      .position_table = spec_.block.rotary ? Tensor() : pass.scratch.position_table,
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
