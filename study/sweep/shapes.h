// Makes a model wider or narrower, and keeps it the same kind of model.
#pragma once

#include <cstdint>

#include "proto/config.pb.h"

namespace deeppipe {

inline int DepthOf(const proto::Config& config) {
  return config.model().encoder_layers() + config.model().decoder_layers();
}
int64_t ParametersOf(const proto::Config& config);

// Both keep the number of query heads that share a head of keys, and as far as they can, the
// feed-forward ratio and the width of a head. They throw UserError if no heads suit.
proto::Config WithWidth(proto::Config config, int hidden);
proto::Config WithParameters(const proto::Config& base, int64_t target);

}  // namespace deeppipe
