// A matrix and its bias, if it has one, with the three operations that use them. Several that read
// the same input can be fused into one.
#pragma once

#include <string>
#include <vector>

#include "model/pass/part.h"
#include "model/pass/sublayer_place.h"

namespace deeppipe {

struct ProjectionSlice {
  std::string name;  // Within the layer, and without ".weight" or ".bias".
  int width = 0;     // Of its output.
  Reach reach = Reach::kBranch;
};

class Projection {
 public:
  // It has a bias if the block has biases, or if it is `biased`.
  Projection(const SublayerPlace& place, int input_width,
             const std::vector<ProjectionSlice>& slices, bool biased = false);
  // The projection that ends a branch. Its bias goes straight into the stream.
  static Projection ToStream(const SublayerPlace& place, int input_width, const std::string& name);

  // The width of the output, over all slices.
  int width() const { return weight_.rows; }
  // The matrix's elements, which is also the number of multiply-adds for each token.
  double weights() const { return static_cast<double>(weight_.size()); }

  // These run the operation, with this projection's parameters added to `args`.
  void Forward(const Pass& pass, LinearArgs args) const;
  void BackwardInput(const Pass& pass, LinearBackwardInputArgs args) const;
  void BackwardWeight(const Pass& pass, const Tensor& x, const Tensor& dy) const;
  // The operation that writes the output's gradient adds into this, in B.
  Tensor BiasGradient(const Pass& pass) const { return pass.parameters.Gradient(bias_); }

 private:
  Projection() = default;

  Parameter weight_;
  Parameter bias_;
};

}  // namespace deeppipe
