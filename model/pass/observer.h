// Lets a caller look at the tensors inside a forward pass.
#pragma once

#include "model/pass/part.h"

namespace deeppipe {

// A pass with an observer is not replayed as a graph, so the observer may download and wait. The
// tensors are in the back end's memory, and hold their values only during the call.
class Observer {
 public:
  virtual ~Observer() = default;

  // A LayerNorm inside a layer has measured each row of its input.
  virtual void AtNorm(LayerId /*layer*/, const Tensor& /*inverse_deviation*/) {}
  virtual void AtAttention(LayerId /*layer*/, Stack /*key_stack*/, const AttentionArgs& /*args*/) {}
  virtual void AfterSublayer(LayerId /*layer*/, const Tensor& /*stream*/) {}
  // `output` is the vocabulary projection's input, in fp32.
  virtual void AtHead(const Tensor& output) = 0;
};

}  // namespace deeppipe
