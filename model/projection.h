// A linear map with a bias: one of a sublayer's matrices, or several fused.
#pragma once

#include <string>
#include <vector>

#include "model/part.h"

namespace deeppipe {

struct ProjectionSlice {
  std::string name;  // Without ".weight" or ".bias".
  double gain = 1;   // Of its Xavier initialisation.
  double weight_lr_scale = 1;
  double bias_lr_scale = 1;
};

struct ProjectionShape {
  int in = 0;
  int out = 0;  // Of each slice.
};

class Projection {
 public:
  Projection() = default;
  Projection(const std::vector<ProjectionSlice>& slices, ProjectionShape shape,
             ParameterLayout& layout);

  // Run the operation with these parameters added to `args`.
  void Forward(const Pass& pass, LinearArgs args) const;
  void BackwardInput(const Pass& pass, LinearBackwardInputArgs args) const;
  void BackwardWeight(const Pass& pass, const Tensor& x, const Tensor& dy) const;

 private:
  Parameter weight_;
  Parameter bias_;
};

}  // namespace deeppipe
