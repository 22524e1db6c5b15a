#include "model/layer_norm.h"

namespace deeppipe {

LayerNormKept LayerNormKept::Bind(Arena& arena, const ModelSpec& spec, int rows) {
  return {arena.Take(spec.precision, spec.capacity, spec.hidden).Rows(0, rows),
          arena.Take(DType::kF32, spec.capacity, 1).Rows(0, rows)};
}

LayerNorm::LayerNorm(const std::string& name, const ModelSpec& spec, float lr_scale,
                     ParameterLayout& layout)
    : gain_(layout.Add(
          {{.name = name + ".weight", .shape = {spec.hidden}, .mean = 1, .lr_scale = lr_scale}})),
      bias_(layout.Add({{.name = name + ".bias", .shape = {spec.hidden}, .lr_scale = lr_scale}})) {}

LayerNorm LayerNorm::Final(const ModelSpec& spec, Stack stack, ParameterLayout& layout) {
  if (spec.norm(stack).form != Norm::Form::kBefore) return {};
  // There is one of these however deep the stack is, so it learns at the full rate.
  return {std::string(NameOf(stack)) + ".layer_norm", spec, 1, layout};
}

void LayerNorm::Forward(const Pass& pass, const LayerNormKept& kept, AddNormArgs args) const {
  if (*this) {
    args.gain = pass.parameters.Weight(gain_);
    args.bias = pass.parameters.Weight(bias_);
    args.normalized = kept.normalized;
    args.inverse_deviation = kept.inverse_deviation;
  }
  pass.backend.AddNorm(args);
}

void LayerNorm::Backward(const Pass& pass, const LayerNormKept& kept,
                         AddNormBackwardArgs args) const {
  if (*this) {
    args.gain = pass.parameters.Weight(gain_);
    args.normalized = kept.normalized;
    args.inverse_deviation = kept.inverse_deviation;
    args.d_gain = pass.parameters.Gradient(gain_);
    args.d_bias = pass.parameters.Gradient(bias_);
  }
  pass.backend.AddNormBackward(args);
}

}  // namespace deeppipe
