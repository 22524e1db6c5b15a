#include "engine/planning/costs.h"

#include <algorithm>
#include <cmath>

#include "model/description.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

constexpr std::string_view kTypicalCpu = R"(
  device: "cpu"
  rates { bf16_tflops: 0.3 fp32_tflops: 0.13 memory_gb_per_second: 25 launch_microseconds: 0.5 }
  within_host { latency_microseconds: 5 gb_per_second: 8 }
  between_hosts { latency_microseconds: 50 gb_per_second: 1 })";
constexpr std::string_view kTypicalGpu = R"(
  device: "cuda"
  rates { bf16_tflops: 550 fp32_tflops: 45 memory_gb_per_second: 2500 launch_microseconds: 2 }
  within_host { latency_microseconds: 10 gb_per_second: 300 }
  between_hosts { latency_microseconds: 20 gb_per_second: 40 })";

// The time of a floating-point operation in a product, of a byte through memory, and of a launch.
struct Prices {
  double flop = 0;
  double byte = 0;
  double launch = 0;
  bool on_gpu = false;
};

Prices PricesOn(const proto::Cluster& cluster, DType precision, int threads) {
  const proto::Rates& rates = cluster.rates();
  const double speedup = OnGpu(cluster) ? 1 : std::pow(threads, 0.8);
  const double tflops = precision == DType::kBf16 ? rates.bf16_tflops() : rates.fp32_tflops();
  return {.flop = 1e-12 / tflops / speedup,
          .byte = 1e-9 / rates.memory_gb_per_second() / speedup,
          .launch = 1e-6 * rates.launch_microseconds(),
          .on_gpu = OnGpu(cluster)};
}

// `reread` is the part of W that an unsplit backward saves, by finding its inputs in cache.
proto::PassSeconds Passes(double forward, double input, double weight, double reread = 0) {
  proto::PassSeconds seconds;
  seconds.set_forward(forward);
  seconds.set_input_gradient(input);
  seconds.set_weight_gradient(weight + reread);
  seconds.set_backward(input + weight);
  seconds.set_recomputed(forward + seconds.backward());
  return seconds;
}

proto::PassSeconds EstimateLayer(const ModelSpec& spec, std::span<const Sublayer> sublayers,
                                 const Prices& prices) {
  // Attention is priced for sentences of this length. Their products are small, and run this many
  // times below a GEMM's rate.
  constexpr double kSentenceTokens = 20;
  constexpr double kAttentionSlowdown = 5;
  const double elements = 1.0 * spec.capacity * spec.hidden;
  double forward = 0;
  double input = 0;
  double weight = 0;
  double reread = 0;
  for (const Sublayer& sublayer : sublayers) {
    const Arithmetic sentence = sublayer.branch().ArithmeticFor({kSentenceTokens, kSentenceTokens});
    const double parameters = sentence.projections / kSentenceTokens;
    const double attention_flops = 2 * sentence.attention / kSentenceTokens * spec.capacity;
    const double gemms = 2 * parameters * spec.capacity * prices.flop + 2 * prices.launch;
    const double attention =
        attention_flops > 0 ? kAttentionSlowdown * attention_flops * prices.flop + prices.launch
                            : 0;
    // The fp32 stream is read and written, and so is whatever the sublayer keeps.
    const double traffic =
        (8 * elements +
         (prices.on_gpu ? 2 : 1) * static_cast<double>(sublayer.bytes().from_forward) +
         parameters * static_cast<double>(SizeOf(spec.precision))) *
            prices.byte +
        prices.launch;
    const double gradients = static_cast<double>(sublayer.bytes().from_backward) * prices.byte;
    forward += gemms + attention + traffic;
    input += gemms + 2 * attention + traffic;
    weight += gemms + (prices.on_gpu ? gradients : 0) + 8 * parameters * prices.byte;
    reread += prices.on_gpu
                  ? 0
                  : 2 * (2 * gradients +
                         static_cast<double>(sublayer.bytes().from_forward) * prices.byte);
  }
  proto::PassSeconds seconds = Passes(forward, input, weight, reread);
  seconds.set_recomputed(seconds.recomputed() + forward);
  return seconds;
}

proto::Costs Estimate(const ModelSpec& spec, const Prices& prices) {
  const double logits = 1.0 * spec.capacity * spec.vocabulary;
  const double stream = 8.0 * spec.capacity * spec.hidden * prices.byte + prices.launch;
  // A CPU waits for each token's row of the table, and its products over logits overflow its cache.
  const double lookups = stream + (prices.on_gpu ? 0 : 3.5e-7 * spec.capacity);
  const double products = 6 * logits * spec.hidden * prices.flop * (prices.on_gpu ? 1 : 1.2);
  // The logits are written, read twice and written again as a gradient, which is read twice.
  const double softmax =
      logits * (12 + 3.0 * static_cast<double>(SizeOf(spec.precision))) * prices.byte;
  // A model with one stack gets a cost for both, since its sample may be scaled to a model with
  // two.
  const ModelDescription model(spec);
  const auto layer_of = [&](Stack stack) {
    return model.layer(spec.depth.of(stack) > 0 ? stack : spec.last_stack());
  };
  proto::Costs costs;
  *costs.mutable_embedding() = Passes(lookups, lookups, 0);
  *costs.mutable_encoder_layer() = EstimateLayer(spec, layer_of(Stack::kEncoder), prices);
  *costs.mutable_decoder_layer() = EstimateLayer(spec, layer_of(Stack::kDecoder), prices);
  *costs.mutable_head() = Passes(stream, products + softmax, 0);
  costs.set_optimizer_seconds_per_parameter((prices.on_gpu ? 38 : 27) * prices.byte);
  costs.set_copy_seconds_per_byte(2 * prices.byte);
  costs.set_packing_seconds_per_token(prices.on_gpu ? 0 : 1.7e-7);
  return costs;
}

double Distance(const ModelSpec& spec, int threads, const proto::Config& sample) {
  const ModelSpec other = ModelSpec::From(sample);
  const auto apart = [](double a, double b) { return std::abs(std::log(a / b)); };
  return (spec.precision == other.precision ? 0 : 4) +
         4 * apart(threads, std::max(1, sample.runtime().threads())) +
         apart(spec.hidden, other.hidden) + apart(spec.ffn, other.ffn) +
         apart(spec.capacity, other.capacity) + apart(spec.vocabulary, other.vocabulary) / 4 +
         apart(spec.depth.total(), other.depth.total()) / 100;
}

const proto::Sample& NearestSample(const proto::Cluster& cluster, const ModelSpec& spec,
                                   int threads) {
  return *std::ranges::min_element(
      cluster.samples(), {}, [&](auto& one) { return Distance(spec, threads, one.config()); });
}

// `wanted` and `expected` are our estimates for the job and for a sample. This replaces `wanted`
// with the sample's measured times, scaled by the ratio of the two estimates.
void Correct(proto::PassSeconds& wanted, const proto::PassSeconds& expected,
             const proto::PassSeconds& measured) {
  const double scale =
      (wanted.forward() + wanted.backward()) / (expected.forward() + expected.backward());
  const double split = measured.input_gradient() + measured.weight_gradient();
  const double backward = measured.has_backward() ? measured.backward() : split;
  wanted.set_forward(scale * measured.forward());
  wanted.set_input_gradient(scale * measured.input_gradient());
  wanted.set_weight_gradient(scale * measured.weight_gradient());
  wanted.set_backward(scale * backward);
  wanted.set_recomputed(scale * (measured.has_recomputed() ? measured.recomputed()
                                                           : 2 * measured.forward() + backward));
}

}  // namespace

bool OnGpu(const proto::Cluster& cluster) {
  return ChoiceOf<proto::Cluster::Device>(cluster.device()) == proto::Cluster::CUDA;
}

proto::Cluster TypicalCluster(bool on_gpu) {
  proto::Cluster cluster;
  MergeText(on_gpu ? kTypicalGpu : kTypicalCpu, "the typical cluster", cluster);
  return cluster;
}

proto::Cluster ReadCluster(const std::filesystem::path& path) {
  proto::Cluster file;
  MergeTextFile(path, file);
  if (!file.has_device()) {
    throw UserError(
        "{} names no `device`, so it is not a cluster file; write one with `deeppipe profile`",
        path.string());
  }
  for (const proto::Sample& sample : file.samples()) {
    try {
      CheckModel(sample.config().model());
    } catch (const UserError& error) {
      throw UserError("{}: in a sample, {}", path.string(), error.what());
    }
  }
  proto::Cluster cluster = TypicalCluster(OnGpu(file));
  cluster.MergeFrom(file);
  if (cluster.name().empty()) cluster.set_name(path.stem());
  return cluster;
}

proto::Costs CostsOn(const proto::Cluster& cluster, const ModelSpec& spec, int threads) {
  proto::Costs costs = Estimate(spec, PricesOn(cluster, spec.precision, threads));
  if (cluster.samples().empty()) return costs;
  const proto::Sample& sample = NearestSample(cluster, spec, threads);
  const ModelSpec timed = ModelSpec::From(sample.config());
  const proto::Costs& measured = sample.costs();
  const proto::Costs expected = Estimate(
      timed, PricesOn(cluster, timed.precision, std::max(1, sample.config().runtime().threads())));

  if (measured.has_embedding()) {
    Correct(*costs.mutable_embedding(), expected.embedding(), measured.embedding());
  }
  if (measured.has_head()) Correct(*costs.mutable_head(), expected.head(), measured.head());
  // A sample with one stack speaks for both.
  const auto correct_layer = [&](proto::PassSeconds& layer, bool by_encoder) {
    Correct(layer, by_encoder ? expected.encoder_layer() : expected.decoder_layer(),
            by_encoder ? measured.encoder_layer() : measured.decoder_layer());
  };
  if (measured.has_encoder_layer() || measured.has_decoder_layer()) {
    correct_layer(*costs.mutable_encoder_layer(), measured.has_encoder_layer());
    correct_layer(*costs.mutable_decoder_layer(), !measured.has_decoder_layer());
  }
  const double slower = costs.copy_seconds_per_byte() / expected.copy_seconds_per_byte();
  if (measured.has_optimizer_seconds_per_parameter()) {
    costs.set_optimizer_seconds_per_parameter(slower * measured.optimizer_seconds_per_parameter());
  }
  if (measured.has_copy_seconds_per_byte()) {
    costs.set_copy_seconds_per_byte(measured.copy_seconds_per_byte());
  }
  if (measured.has_packing_seconds_per_token()) {
    costs.set_packing_seconds_per_token(measured.packing_seconds_per_token());
  }
  return costs;
}

double JitterOn(const proto::Cluster& cluster, const ModelSpec& spec, int threads) {
  return cluster.samples().empty() ? 0 : NearestSample(cluster, spec, threads).jitter();
}

void SetLinks(const proto::Cluster& cluster, bool on_one_host, Machines& machines) {
  const auto link = [](const proto::LinkRates& rates) {
    return Link{1e-6 * rates.latency_microseconds(), 1e-9 / rates.gb_per_second()};
  };
  machines.within_host = link(cluster.within_host());
  machines.between_hosts = link(cluster.between_hosts());
  machines.between_replicas = on_one_host ? machines.within_host : machines.between_hosts;
}

}  // namespace deeppipe
