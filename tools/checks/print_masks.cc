// Prints what an encoder-only model is fed, so that tools/checks/compare.py can hide the same
// tokens. Each line is one step, in JSON: for each sentence, its input ids and its targets, -1 for
// none. Usage: print_masks DATA key=value...
#include <fmt/format.h>
#include <glog/logging.h>

#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "data/batching/pair_batcher.h"
#include "data/corpus.h"
#include "engine/feed.h"
#include "engine/input.h"
#include "model/config.h"
#include "runtime/cpu/cpu.h"

namespace deeppipe {
namespace {

nlohmann::json Sentences(const Feed& feed) {
  nlohmann::json sentences = nlohmann::json::array();
  for (int i = 0; i < feed.windows(); ++i) {
    const Batch& batch = feed.batch(i);
    for (const RowSpan& rows : std::span(batch.encoder.sentences, batch.header->sequences)) {
      sentences.push_back({std::span(batch.encoder.tokens + rows.first, rows.length),
                           std::span(batch.targets + rows.first, rows.length)});
    }
  }
  return sentences;
}

void PrintSteps(const std::string& data, const std::vector<std::string>& overrides) {
  const auto [config, corpus] = ResolveInput(ReadConfig("", overrides), data, /*on_gpu=*/false);
  const proto::TrainConfig& train = config.train();
  const ModelSpec spec = SpecOf(config);
  const auto backend = MakeCpuBackend(1);
  const FeedOptions options = {.windows = train.microbatches(),
                               .seed = train.seed(),
                               .eos = corpus.info.eos_id(),
                               .mask = corpus.info.unk_id()};
  Feed feed(spec, options, *backend);
  PairBatcher batcher(*corpus.train, {train.microbatch_tokens(), train.microbatches()},
                      train.seed(), {});
  for (int64_t step = 1; step <= train.steps(); ++step) {
    feed.Pack(batcher.Next(), step);
    fmt::print("{}\n", Sentences(feed).dump());
  }
}

}  // namespace
}  // namespace deeppipe

int main(int argc, char** argv) {
  CHECK_GE(argc, 2) << "usage: print_masks DATA key=value...";
  deeppipe::PrintSteps(argv[1], {argv + 2, argv + argc});
}
