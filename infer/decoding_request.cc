#include "infer/decoding_request.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "engine/input.h"
#include "runtime/error.h"

namespace deeppipe {

void ConfigureSearch(const DecodingRequest& request, int ranks, int least_tokens,
                     proto::Config& config) {
  constexpr int kUsualCapacity = 1024;
  constexpr int kMostCapacity = 1 << 16;
  if (request.search.beam < 1) throw UserError("--beam must be at least 1");
  if (request.max_tokens.value_or(1) < 1) throw UserError("--max_tokens must be at least 1");
  if (!std::isfinite(request.search.length_penalty)) {
    throw UserError("--length_penalty must be a finite number, such as 1");
  }
  const proto::TrainConfig user = ReadConfig("", request.overrides).train();
  proto::TrainConfig& train = *config.mutable_train();
  if (!user.has_microbatch_tokens())
    train.set_microbatch_tokens(std::clamp(least_tokens, kUsualCapacity, kMostCapacity));
  if (!user.has_microbatches()) train.set_microbatches(ranks);
  config.mutable_pipeline()->clear_data_parallel();
}

void PrintResult(const World& world, const std::string& text) {
  if (!world.is_coordinator()) return;
  world.AwaitUser([&] {
    fmt::print("{}", text);
    if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  });
}

}  // namespace deeppipe
