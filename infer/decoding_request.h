// What `translate` and `generate` share: their options, and how they open a model and print.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "data/batching/batcher.h"
#include "infer/beam_search.h"
#include "parallel/comm/world.h"
#include "proto/config.pb.h"
#include "store/checkpoint_list.h"

namespace deeppipe {

struct DecodingRequest {
  CheckpointChoice model;
  std::span<const std::string> overrides;
  SearchOptions search;  // When it samples, `keep` is the number of samples.
  uint64_t seed = 1;
  std::optional<int> max_tokens;  // With the end of sentence.
};

// Checks the request, and gives micro-batches that suit searches. Unless the user's keys say
// otherwise, they hold at least `least_tokens`. Throws UserError.
BatchShape BatchesForSearch(const DecodingRequest& request, const proto::TrainConfig& keys,
                            int ranks, int least_tokens);

// The coordinator prints it to standard output at once.
void PrintResult(const World& world, const std::string& text);

}  // namespace deeppipe
