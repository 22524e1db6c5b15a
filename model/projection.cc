#include "model/projection.h"

#include <cmath>
#include <utility>

namespace deeppipe {

Projection::Projection(const std::vector<ProjectionSlice>& slices, ProjectionShape shape,
                       ParameterLayout& layout) {
  const double xavier = std::sqrt(2.0 / (shape.in + shape.out));
  std::vector<NamedTensor> weights;
  std::vector<NamedTensor> biases;
  for (const ProjectionSlice& slice : slices) {
    weights.push_back({.name = slice.name + ".weight",
                       .shape = {shape.out, shape.in},
                       .deviation = static_cast<float>(slice.gain * xavier),
                       .lr_scale = static_cast<float>(slice.weight_lr_scale)});
    biases.push_back({.name = slice.name + ".bias",
                      .shape = {shape.out},
                      .lr_scale = static_cast<float>(slice.bias_lr_scale)});
  }
  weight_ = layout.Add(std::move(weights));
  bias_ = layout.Add(std::move(biases));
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
  pass.backend.LinearBackwardWeight({.x = x,
                                     .dy = dy,
                                     .d_weight = pass.parameters.Gradient(weight_),
                                     .d_bias = pass.parameters.Gradient(bias_)});
}

}  // namespace deeppipe
