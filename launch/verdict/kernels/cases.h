// The operations that take a training step's time, each as a model of this shape runs it in bf16.
#pragma once

#include <vector>

#include "launch/verdict/kernels/operands.h"
#include "launch/verdict/shape.h"

namespace deeppipe::verdict {

Extents ExtentsOf(const Shape& shape);

std::vector<Case> ProductCases(const Shape& shape);
std::vector<Case> AttentionCases(const Shape& shape);
// Attention over long sequences, rotary positions and SwiGLU.
std::vector<Case> LlamaCases(const Shape& shape);
std::vector<Case> StreamCases(const Shape& shape);
std::vector<Case> NormCases(const Shape& shape);
// The loss and the optimizer.
std::vector<Case> UpdateCases(const Shape& shape);

}  // namespace deeppipe::verdict
