#include "model/modules/projection.h"

namespace deeppipe {

Projection::Projection(const SublayerPlace& place, int input_width,
                       const std::vector<ProjectionSlice>& slices, bool biased) {
  std::vector<TensorDeclaration> weights;
  std::vector<TensorDeclaration> biases;
  for (const auto& [name, width, reach] : slices) {
    weights.push_back({name + ".weight", {width, input_width}, Role::kMatrix, reach});
    biases.push_back({name + ".bias", {width}, Role::kBias, reach});
  }
  weight_ = place.table.Add(place.layer, weights);
  if (place.spec.block.biases || biased) bias_ = place.table.Add(place.layer, biases);
}

Projection Projection::ToStream(const SublayerPlace& place, int input_width,
                                const std::string& name) {
  const int width = place.spec.hidden;
  Projection projection;
  projection.weight_ = place.table.Add(place.layer, {{name + ".weight",
                                                      {width, input_width},
                                                      Role::kMatrix,
                                                      Reach::kBranch,
                                                      /*ends_branch=*/true}});
  if (!place.spec.block.biases) return projection;
  projection.bias_ =
      place.table.Add(place.layer, {{name + ".bias", {width}, Role::kBias, Reach::kStream}});
  return projection;
}

void Projection::Forward(const Pass& pass, LinearArgs args) const {
  args.weight = pass.parameters.Operand(weight_);
  args.bias = pass.parameters.Operand(bias_);
  pass.backend.Linear(args);
}

void Projection::BackwardInput(const Pass& pass, LinearBackwardInputArgs args) const {
  args.weight = pass.parameters.Operand(weight_);
  pass.backend.LinearBackwardInput(args);
}

void Projection::BackwardWeight(const Pass& pass, const Tensor& x, const Tensor& dy) const {
  pass.backend.LinearBackwardWeight(
      {.x = x, .dy = dy, .d_weight = pass.parameters.Gradient(weight_)});
}

}  // namespace deeppipe
