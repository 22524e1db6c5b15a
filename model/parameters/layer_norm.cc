#include "model/parameters/layer_norm.h"

#include "model/observer.h"

namespace deeppipe {

LayerNorm::LayerNorm(std::optional<LayerId> layer, const std::string& name, int width,
                     TensorTable& table)
    : layer_(layer),
      gain_(table.Add(layer, {{name + ".weight", {width}, Role::kGain, Reach::kStream}})),
      bias_(table.Add(layer, {{name + ".bias", {width}, Role::kBias, Reach::kStream}})) {}

LayerNorm::LayerNorm(const SublayerPlace& place, const std::string& suffix)
    : LayerNorm(place.layer, place.name + suffix, place.spec.hidden, place.table) {}

LayerNorm LayerNorm::Final(const ModelSpec& spec, Stack stack, TensorTable& table) {
  if (!spec.scheme(stack).ends_with_norm) return {};
  return {std::nullopt, std::string(NameOf(stack)) + ".layer_norm", spec.hidden, table};
}

LayerNormKept LayerNorm::Bind(Binder& memory) const {
  if (!*this) return {};
  return {memory.Operand(Lifetime::kFromForward, gain_.cols),
          memory.Floats(Lifetime::kFromForward, 1)};
}

void LayerNorm::Forward(const Pass& pass, const LayerNormKept& kept, AddNormArgs args) const {
  if (*this) {
    args.gain = pass.parameters.Weight(gain_);
    args.bias = pass.parameters.Weight(bias_);
    args.normalized = kept.normalized;
    args.inverse_deviation = kept.inverse_deviation;
  }
  pass.backend.AddNorm(args);
  if (layer_ && pass.observer != nullptr) pass.observer->AtNorm(*layer_, kept.inverse_deviation);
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
