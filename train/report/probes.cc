#include "train/report/probes.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "data/batching/batcher.h"
#include "runtime/io/checksum.h"
#include "train/report/layer_gradients.h"

namespace deeppipe {

Probes::Probes(Engine& engine, const Examples& examples, int64_t step, proto::ProbeOrigin& origin)
    : spec_(engine.spec()), origin_(origin), inspector_(engine), feed_(engine.MakeFeed(spec_)) {
  OrderedBatcher batcher(examples, {spec_.window_rows(), 1});
  const std::span<const Microbatch> first = batcher.Next();
  feed_->Pack(first, 0);
  const uint32_t checksum = Crc32(std::as_bytes(std::span(first[0].tokens.target)));
  if (origin.output_size() > 0 && origin.batch_crc32() == checksum) return;
  const std::vector<float> output = inspector_.Run(*feed_, 0).output;
  origin.set_step(step);
  origin.set_batch_crc32(checksum);
  origin.mutable_output()->Assign(output.begin(), output.end());
}

std::string Probes::Line(int64_t step, std::span<const double> squares) {
  const Inspection now = inspector_.Run(*feed_, 0);
  double update = 0;
  for (int i = 0; i < origin_.output_size(); ++i) {
    update += std::pow(now.output[i] - origin_.output(i), 2);
  }
  nlohmann::ordered_json line = {
      {"step", step},
      {"origin_step", origin_.step()},
      {"model_update", std::sqrt(update * spec_.hidden / origin_.output_size())}};

  const std::vector<double> norms = LayerGradientNorms(spec_, squares);
  for (const Stack stack : kStacks) {
    if (spec_.depth.of(stack) == 0) continue;
    const int first_layer = LayerId{stack, 0}.Number(spec_.depth);
    const auto add = [&](const char* key, const std::vector<double>& by_layer) {
      const auto first = by_layer.begin() + first_layer;
      line[std::string(NameOf(stack))][key] = std::vector(first, first + spec_.depth.of(stack));
    };
    add("grad_norm", norms);
    if (now.norms[first_layer] > 0) add("norm_input", now.norm_input);
    add("attention_entropy", now.self_entropy);
    if (stack == Stack::kDecoder && spec_.depth.has_both()) {
      add("cross_attention_entropy", now.cross_entropy);
    }
  }
  return line.dump();
}

}  // namespace deeppipe
