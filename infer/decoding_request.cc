#include "infer/decoding_request.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "runtime/error.h"

namespace deeppipe {

namespace {

void CheckSearch(const SearchOptions& search) {
  constexpr int kMostKept = 4096;
  if (search.beam < 1) throw UserError("--beam must be at least 1");
  if (!std::isfinite(search.length_penalty)) {
    throw UserError("--length_penalty must be a finite number, such as 1");
  }
  if (search.keep < 1 || search.keep > kMostKept) {
    throw UserError("--nbest must be from 1 to {}", kMostKept);
  }
  if (!search.sampling) {
    if (search.keep <= search.beam) return;
    throw UserError("--nbest={0} needs a --beam of at least {0}", search.keep);
  }
  const auto [temperature, top_p] = *search.sampling;
  if (!(temperature >= 1e-6 && temperature <= 1e6)) {
    throw UserError("--temperature must be 0, which is greedy, or from 1e-6 to 1e6");
  }
  if (!(top_p > 0 && top_p <= 1)) throw UserError("--top_p must be over 0, and at most 1");
  if (search.beam > 1) {
    throw UserError("--temperature and --top_p sample in place of a search; leave --beam out");
  }
}

}  // namespace

BatchShape BatchesForSearch(const DecodingRequest& request, const proto::TrainConfig& keys,
                            int ranks, int least_tokens) {
  constexpr int kUsualCapacity = 1024;
  constexpr int kMostCapacity = 1 << 16;
  CheckSearch(request.search);
  if (request.max_tokens.value_or(1) < 1) throw UserError("--max_tokens must be at least 1");
  return {keys.has_microbatch_tokens() ? keys.microbatch_tokens()
                                       : std::clamp(least_tokens, kUsualCapacity, kMostCapacity),
          keys.has_microbatches() ? keys.microbatches() : ranks};
}

void PrintResult(const World& world, const std::string& text) {
  if (!world.is_coordinator()) return;
  world.AwaitUser([&] {
    fmt::print("{}", text);
    if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  });
}

}  // namespace deeppipe
