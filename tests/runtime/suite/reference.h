// What each operation must compute, in plain double precision.
//
// Each function reads its inputs from the device, so it is called before the operation runs.
#pragma once

#include "runtime/operations.h"
#include "tests/runtime/suite/device.h"
#include "tests/runtime/suite/values.h"

namespace deeppipe::suite {

// Before the activation.
Values ExpectedSums(Device& device, const LinearArgs& args);
Values Activated(Values values, Activation activation);
Values Expected(Device& device, const LinearBackwardInputArgs& args);
Values Expected(Device& device, const LinearBackwardWeightArgs& args);

// What a bias's gradient must become, from what it was `before` and the `rows` that were written.
Values WithRowsAdded(Values before, const Values& rows, DType stored);

// The gradients are left out unless `d_out` is given.
struct AttentionResults {
  Values out, log_sum, dq, dk, dv;
};
AttentionResults Expected(Device& device, const AttentionBackwardArgs& args);

Values Expected(Device& device, const RotateArgs& args);

struct SwiGluResults {
  Values out, d_projected;
};
SwiGluResults Expected(Device& device, const SwiGluArgs& args);

struct AddNormResults {
  Values sum, out, normalized, inverse_deviation;
};
AddNormResults Expected(Device& device, const AddNormArgs& args);

struct AddNormGradients {
  Values d_residual, d_branch, d_gate, d_gain, d_bias;
};
AddNormGradients Expected(Device& device, const AddNormBackwardArgs& args);

Values Expected(Device& device, const ApplyGainArgs& args);
Values Expected(Device& device, const EmbedArgs& args);
Values Expected(Device& device, const EmbedBackwardArgs& args);

struct SlicedLogits {
  std::vector<int32_t> targets;
  float smoothing = 0;
  std::vector<Tensor> slices;
};
// The losses, and then each slice's gradient, from exponentials that are stored as `operand`.
std::vector<Values> Expected(Device& device, const SlicedLogits& sliced, DType operand);

// Each is one row, that of the flat buffer.
struct AdamState {
  Values weights, gradients, first_moments, second_moments;
};
AdamState Expected(Device& device, const AdamWArgs& args, AdamState state);

}  // namespace deeppipe::suite
