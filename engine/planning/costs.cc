#include "engine/planning/costs.h"

#include <algorithm>
#include <cmath>

#include "engine/planning/estimate.h"
#include "model/config.h"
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
  rates { bf16_tflops: 600 fp32_tflops: 45 memory_gb_per_second: 2700 launch_microseconds: 2.4 }
  within_host { latency_microseconds: 10 gb_per_second: 48 }
  between_hosts { latency_microseconds: 20 gb_per_second: 40 })";

// A sample that does not say is taken to be of sentences, as like the job's as those can be.
proto::Sequences SequencesOf(const proto::Sample& sample, const CostedJob& job) {
  if (sample.has_sequences()) return sample.sequences();
  proto::Sequences sequences = job.sequences;
  sequences.set_source_length(std::min(sequences.source_length(), kLongSentence));
  sequences.set_target_length(std::min(sequences.target_length(), kLongSentence));
  return sequences;
}

double Distance(const CostedJob& job, const proto::Sample& sample) {
  const ModelSpec& spec = job.spec;
  const ModelSpec other = SpecOf(sample.config());
  const auto apart = [](double a, double b) { return std::abs(std::log(a / b)); };
  return (spec.precision == other.precision ? 0 : 4) +
         (spec.scheme(spec.last_stack()).work == other.scheme(other.last_stack()).work ? 0 : 0.25) +
         4 * apart(job.threads, std::max(1, sample.config().runtime().threads())) +
         apart(spec.hidden, other.hidden) + apart(spec.ffn, other.ffn) +
         apart(spec.capacity, other.capacity) + apart(spec.vocabulary, other.vocabulary) / 4 +
         apart(job.sequences.target_length(), sample.sequences().target_length()) / 2 +
         apart(spec.depth.total(), other.depth.total()) / 100;
}

const proto::Sample& NearestSample(const proto::Cluster& cluster, const CostedJob& job) {
  return *std::ranges::min_element(cluster.samples(), {},
                                   [&](auto& one) { return Distance(job, one); });
}

proto::Costs Estimate(const proto::Cluster& cluster, const CostedJob& job) {
  return EstimateCosts(job.spec, job.sequences, {cluster.rates(), OnGpu(cluster), job.threads});
}

// `wanted` and `expected` are our estimates for the job and for a sample. This replaces `wanted`
// with the sample's measured times, scaled by the ratio of the two estimates.
void Correct(proto::PassSeconds& wanted, const proto::PassSeconds& expected,
             const proto::PassSeconds& measured) {
  const double scale =
      (wanted.forward() + wanted.backward()) / (expected.forward() + expected.backward());
  const double split = measured.input_gradient() + measured.weight_gradient();
  const double backward = measured.has_backward() ? measured.backward() : split;
  wanted.set_forward_growth(wanted.forward_growth() * scale * measured.forward() /
                            wanted.forward());
  const double input = std::min(measured.input_gradient(), backward - measured.weight_gradient());
  wanted.set_backward_growth(wanted.backward_growth() * scale * std::max(0.0, input) /
                             wanted.input_gradient());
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

proto::Costs CostsOn(const proto::Cluster& cluster, const CostedJob& job) {
  proto::Costs costs = Estimate(cluster, job);
  if (cluster.samples().empty()) return costs;
  const proto::Sample& sample = NearestSample(cluster, job);
  const proto::Costs& measured = sample.costs();
  const proto::Costs expected =
      Estimate(cluster, {SpecOf(sample.config()), SequencesOf(sample, job),
                         std::max(1, sample.config().runtime().threads())});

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

double JitterOn(const proto::Cluster& cluster, const CostedJob& job) {
  return cluster.samples().empty() ? 0 : NearestSample(cluster, job).jitter();
}

Link LinkOf(const proto::LinkRates& rates) {
  const double closing = std::max(rates.gb_per_second(), rates.closing_gb_per_second());
  return {1e-6 * rates.latency_microseconds(), 1e-9 / rates.gb_per_second(),
          closing / rates.gb_per_second()};
}

}  // namespace deeppipe
