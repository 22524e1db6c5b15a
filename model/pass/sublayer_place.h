// Tells a branch or a residual scheme, as it is built, where in the model it stands.
#pragma once

#include <cstdint>
#include <string>

#include "model/parameters/tensor_table.h"
#include "model/spec/spec.h"

namespace deeppipe {

struct SublayerPlace {
  const ModelSpec& spec;  // This outlives the sublayer, and the other members do not.
  TensorTable& table;     // Receives the sublayer's tensors.
  LayerId layer;
  std::string name;  // The sublayer's name within its layer, such as "self_attn".
  // The number to give dropout inside the branch. No other dropout in the model has it.
  uint32_t dropout_site = 0;
  bool ends_model = false;  // Whether only the vocabulary head follows.
  int number = 0;           // Among its stack's sublayers, from 0.

  const ResidualScheme& scheme() const { return spec.scheme(layer.stack); }
};

}  // namespace deeppipe
