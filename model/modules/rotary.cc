#include "model/modules/rotary.h"

namespace deeppipe {
namespace {

// The same memory, with all heads of a token in one row.
Tensor ByToken(const Tensor& by_head, const Tensor& shape) {
  return Tensor::Dense(by_head.data, by_head.dtype, shape.rows, shape.cols);
}

}  // namespace

Rotary::Rotary(const SublayerPlace& place) : spec_(place.spec), stack_(place.layer.stack) {
  if (!spec_.qk_norm) return;
  norms_ = {LayerNorm::OfHeads(place, ".q_norm"), LayerNorm::OfHeads(place, ".k_norm")};
}

Rotary::Views Rotary::Bind(Binder& memory) const {
  using enum Lifetime;
  Views views;
  for (int part = 0; part < 2 && spec_.qk_norm; ++part) {
    const int heads = HeadsOf(part);
    views.kept[part] = {memory.ByHead(kFromForward, spec_.precision, heads, spec_.head_dim),
                        memory.ByHead(kFromForward, DType::kF32, heads, 1)};
    views.by_head[part] = memory.ByHead(kWithinPass, DType::kF32, heads, spec_.head_dim);
  }
  return views;
}

Tensor Rotary::Part(const Tensor& projected, int part) const {
  return projected.Cols(part * spec_.attended(), HeadsOf(part) * spec_.head_dim);
}

Tensor Rotary::BothParts(const Tensor& projected) const {
  return projected.Cols(0, (HeadsOf(0) + HeadsOf(1)) * spec_.head_dim);
}

void Rotary::Turn(const Pass& pass, RotateArgs args) const {
  args.positions = pass.batch.side(stack_).positions;
  args.table = pass.scratch.position_table;
  pass.backend.Rotate(args);
}

void Rotary::Forward(const Pass& pass, const Views& views, const Tensor& projected) const {
  if (!spec_.block.rotary) return;
  if (!spec_.qk_norm) return Turn(pass, {.from = BothParts(projected), .to = BothParts(projected)});
  for (int part = 0; part < 2; ++part) {
    const Tensor own = Part(projected, part);
    const Tensor& by_head = views.by_head[part];
    pass.backend.Rotate({.from = own, .to = ByToken(by_head, own)});
    norms_[part].Forward(pass, views.kept[part], {.residual = by_head, .out = by_head});
    Turn(pass, {.from = ByToken(by_head, own), .to = own});
  }
}

void Rotary::Backward(const Pass& pass, const Views& views, const Tensor& d_projected) const {
  if (!spec_.block.rotary) return;
  const Tensor both = BothParts(d_projected);
  if (!spec_.qk_norm) return Turn(pass, {.inverse = true, .from = both, .to = both});
  for (int part = 0; part < 2; ++part) {
    const Tensor own = Part(d_projected, part);
    const Tensor& by_head = views.by_head[part];
    Turn(pass, {.inverse = true, .from = own, .to = ByToken(by_head, own)});
    norms_[part].Backward(pass, views.kept[part], {.d_out = by_head, .d_residual = by_head});
    pass.backend.Rotate({.from = ByToken(by_head, own), .to = own});
  }
}

}  // namespace deeppipe
