// Finds out what a job's micro-batches will hold, by packing a few of them.
#pragma once

#include <cstdint>

#include "data/corpus.h"
#include "proto/cluster.pb.h"
#include "proto/config.pb.h"

namespace deeppipe {

// Each figure is a mean for one micro-batch.
struct Packing {
  proto::Sequences sequences;
  double examples = 0;
  double target_tokens = 0;
  double flops = 0;  // As MFU counts them.
};

// Whether planning goes by `train.sequence_tokens`, and not by the corpus.
inline bool AssumesLength(const proto::Config& config, const Corpus& corpus) {
  return config.train().has_sequence_tokens() && !corpus.info.documents();
}

// Throws UserError.
Packing MeasurePacking(const proto::Config& config, const Corpus& corpus);

}  // namespace deeppipe
