#include "model/modules/layer_norm.h"

#include "model/pass/observer.h"

namespace deeppipe {

// `declared` is the gain, without the end of its name.
LayerNorm::LayerNorm(const ModelSpec& spec, std::optional<LayerId> layer,
                     const TensorDeclaration& declared, TensorTable& table)
    : epsilon_(spec.norm_eps) {
  const auto add = [&](const char* ending, Role role) {
    TensorDeclaration tensor = declared;
    tensor.name += ending;
    tensor.role = role;
    tensor.exact = true;
    return table.Add(layer, {tensor});
  };
  gain_ = add(".weight", Role::kGain);
  if (spec.block.biases) bias_ = add(".bias", Role::kBias);
}

LayerNorm::LayerNorm(const SublayerPlace& place, Reach reach, bool makes_logits)
    : LayerNorm(place.spec, place.layer,
                {.name = place.name + "_layer_norm",
                 .shape = {place.spec.hidden},
                 .reach = reach,
                 .makes_logits = makes_logits},
                place.table) {
  observed_ = place.layer;
}

LayerNorm LayerNorm::Before(const SublayerPlace& place, Reach reach) {
  return {place, reach, false};
}
LayerNorm LayerNorm::After(const SublayerPlace& place) {
  return {place, Reach::kStream, place.ends_model};
}

LayerNorm LayerNorm::Second(const SublayerPlace& place, TensorDeclaration declared) {
  declared.name = place.name + "_post_layer_norm";
  declared.shape = {place.spec.hidden};
  return {place.spec, place.layer, declared, place.table};
}

LayerNorm LayerNorm::Final(const ModelSpec& spec, Stack stack, TensorTable& table) {
  if (!spec.scheme(stack).ends_with_norm) return {};
  return {spec,
          std::nullopt,
          {.name = std::string(NameOf(stack)) + ".layer_norm",
           .shape = {spec.hidden},
           .makes_logits = stack == spec.last_stack()},
          table};
}

LayerNorm LayerNorm::OfHeads(const SublayerPlace& place, const std::string& suffix) {
  return {place.spec, place.layer, {place.name + suffix, {place.spec.head_dim}}, place.table};
}

LayerNormKept LayerNorm::Bind(Binder& memory) const {
  if (!*this) return {};
  return {memory.Operand(Lifetime::kFromForward, gain_.cols),
          memory.Floats(Lifetime::kFromForward, 1)};
}

void LayerNorm::Forward(const Pass& pass, const LayerNormKept& kept, AddNormArgs args) const {
  if (*this) {
    args.gain = pass.parameters.Exact(gain_);
    args.bias = pass.parameters.Exact(bias_);
    args.epsilon = epsilon_;
    args.normalized = kept.normalized;
    args.inverse_deviation = kept.inverse_deviation;
  }
  pass.backend.AddNorm(args);
  if (observed_ && pass.observer != nullptr) {
    pass.observer->AtNorm(*observed_, kept.inverse_deviation);
  }
}

void LayerNorm::Backward(const Pass& pass, const LayerNormKept& kept,
                         const AddNormBackwardArgs& args) const {
  pass.backend.AddNormBackward(BackwardArgs(pass, kept, args));
}

AddNormBackwardArgs LayerNorm::BackwardArgs(const Pass& pass, const LayerNormKept& kept,
                                            AddNormBackwardArgs args) const {
  if (*this) {
    args.gain = pass.parameters.Exact(gain_);
    args.normalized = kept.normalized;
    args.inverse_deviation = kept.inverse_deviation;
    args.d_gain = pass.parameters.Gradient(gain_);
    args.d_bias = pass.parameters.Gradient(bias_);
  }
  return args;
}

void LayerNorm::Repeat(const Pass& pass, const LayerNormKept& kept, const Tensor& operand) const {
  pass.backend.ApplyGain({.normalized = kept.normalized,
                          .gain = pass.parameters.Exact(gain_),
                          .bias = pass.parameters.Exact(bias_),
                          .out = operand});
}

}  // namespace deeppipe
