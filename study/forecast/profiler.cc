#include "study/forecast/profiler.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>
#include <utility>

#include "engine/planning/costs.h"
#include "engine/planning/model_chain.h"
#include "model/config.h"
#include "model/description.h"
#include "parallel/comm/link_check.h"
#include "runtime/ceilings.h"
#include "runtime/cpu/cpu.h"
#include "runtime/cuda/cuda.h"
#include "runtime/work_clock.h"
#include "study/forecast/unit_timer.h"

namespace deeppipe {
namespace {

namespace pb = google::protobuf;

constexpr std::string_view kWhat = "the units to be timed";
constexpr int kMaxWorkers = 8;

// Of one micro-batch, or one window of slices, through a model, and of that model in a UnitTimer.
struct Size {
  double seconds = 0;
  double bytes = 0;
  double head_seconds = 0;

  bool Within(const Size& limit) const { return seconds <= limit.seconds && bytes <= limit.bytes; }
};

Size SizeOfSample(const proto::Config& config, const proto::Sequences& sequences, bool on_gpu) {
  const ModelSpec spec = SpecOf(config);
  const Chain chain = ModelChain(spec, CostsOn(TypicalCluster(on_gpu), {spec, sequences}), {});
  int64_t bytes = CountParameters(spec) * Parameters::BytesPerElement({spec.precision});
  Size size;
  for (int index = 0; index < spec.units(); ++index) {
    const Unit& unit = chain.UnitIn(index, true);
    const double seconds =
        unit.forward_seconds + unit.input_gradient_seconds + unit.weight_gradient_seconds;
    size.seconds += spec.window_slices * seconds;
    if (spec.slice_units().Contains(index)) size.head_seconds += spec.window_slices * seconds;
    bytes += 2 * unit.tied_bytes + unit.overhead_bytes + unit.run_bytes + unit.gradient_bytes;
    bytes += spec.window_slices * (2 * unit.activation_bytes + unit.recompute_activation_bytes);
  }
  size.bytes = static_cast<double>(bytes);
  return size;
}

// Halves whatever is dearest. Returns false if nothing is left to halve.
bool Narrow(proto::Config& config, const Size& size, double length) {
  constexpr int kFewPieces = 4096;
  constexpr int kFewTokens = 256;
  proto::ModelConfig& model = *config.mutable_model();
  const int tokens = config.train().microbatch_tokens();
  if (model.vocab_size() > kFewPieces && 3 * size.head_seconds > size.seconds) {
    model.set_vocab_size(model.vocab_size() / 2);
  } else if (WindowSlices(config.train()) == 1 &&
             tokens >= 2 * std::max<double>(kFewTokens, length)) {
    config.mutable_train()->set_microbatch_tokens(tokens / 2);
  } else if (model.ffn() > 4 * model.hidden()) {
    model.set_ffn(model.ffn() / 2);
  } else if (model.heads() > 1) {
    const int heads = model.heads() / 2;
    if (model.has_kv_heads())
      model.set_kv_heads(heads / std::gcd(heads, model.heads() / model.kv_heads()));
    model.set_hidden(std::max(4, model.hidden() * heads / model.heads()));
    model.set_heads(heads);
  } else {
    return false;
  }
  return true;
}

// A rank's share of the layers, or enough of them to overflow the caches as that share would.
proto::Config SampleConfig(const Workload& workload, int ranks, const proto::Cluster& cluster,
                           double bytes) {
  const bool on_gpu = OnGpu(cluster);
  const proto::Config& whole = workload.config;
  const proto::Sequences& sequences = workload.packing.sequences;
  proto::Config config;
  *config.mutable_model() = whole.model();
  config.mutable_train()->set_precision(SpecOf(whole, cluster.native_bf16()).PrecisionWord());
  config.mutable_train()->set_microbatch_tokens(whole.train().microbatch_tokens());
  config.mutable_train()->set_microbatches(whole.train().microbatches());
  if (WindowSlices(whole.train()) > 1) {
    config.mutable_train()->set_sequence_tokens(whole.train().sequence_tokens());
  }
  if (whole.pipeline().recompute()) config.mutable_pipeline()->set_recompute(true);
  const auto cut_to = [&](int most) {
    const auto cut = [&](int layers) {
      return std::min({layers, most, std::max(2, (layers + ranks - 1) / ranks)});
    };
    config.mutable_model()->set_encoder_layers(cut(whole.model().encoder_layers()));
    config.mutable_model()->set_decoder_layers(cut(whole.model().decoder_layers()));
    return SizeOfSample(config, sequences, on_gpu);
  };
  const Size easy = {0.1, bytes / 2};
  int most = 256;
  while (most > 2 && !cut_to(most).Within(easy)) most = std::max(2, most * 3 / 4);
  Size size = cut_to(most);
  if (size.Within({4 * easy.seconds, bytes})) return config;
  while (!size.Within(easy) && Narrow(config, size, sequences.target_length()))
    size = SizeOfSample(config, sequences, on_gpu);
  return config;
}

// Adds `share` of each number of `part`, whose fields are all doubles or such messages.
void AddShare(const pb::Message& part, double share, pb::Message& sum) {
  const pb::Reflection& access = *part.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  access.ListFields(part, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->message_type() != nullptr) {
      AddShare(access.GetMessage(part, field), share, *access.MutableMessage(&sum, field));
    } else {
      access.SetDouble(&sum, field,
                       access.GetDouble(sum, field) + share * access.GetDouble(part, field));
    }
  }
}

std::vector<UnitTimes> MeasureOnThreads(const proto::Config& config, const Examples& examples,
                                        int workers, double seconds) {
  std::vector<std::unique_ptr<Backend>> backends(workers);
  for (auto& backend : backends) backend = MakeCpuBackend(config.runtime().threads());
  std::vector<std::future<UnitTimes>> running;
  running.reserve(workers);
  for (const auto& backend : backends) {
    running.push_back(std::async(std::launch::async, [&] {
      const WorkingThread working;
      return UnitTimer(config, examples, *backend).Measure(seconds);
    }));
  }
  std::vector<UnitTimes> results(workers);
  std::ranges::transform(running, results.begin(), [](auto& result) { return result.get(); });
  return results;
}

std::vector<UnitTimes> GatherFromRanks(World& world, const UnitTimes& own) {
  const std::vector<std::string> costs = world.AllGather(own.costs.SerializeAsString(), kWhat);
  const std::vector<std::string> rounds = world.AllGather(
      {reinterpret_cast<const char*>(own.rounds.data()), own.rounds.size() * sizeof(double)},
      kWhat);
  std::vector<UnitTimes> all(world.size());
  for (int rank = 0; rank < world.size(); ++rank) {
    CHECK(all[rank].costs.ParseFromString(costs[rank]));
    all[rank].rounds.resize(rounds[rank].size() / sizeof(double));
    std::memcpy(all[rank].rounds.data(), rounds[rank].data(), rounds[rank].size());
  }
  return all;
}

double Jitter(std::span<const UnitTimes> workers) {
  constexpr double kMost = 0.9;
  size_t count = workers.front().rounds.size();
  for (const UnitTimes& worker : workers) count = std::min(count, worker.rounds.size());
  double slowest = 0;
  double all = 0;
  for (size_t round = 0; round < count; ++round) {
    double most = 0;
    for (const UnitTimes& worker : workers) {
      most = std::max(most, worker.rounds[round]);
      all += worker.rounds[round];
    }
    slowest += most;
  }
  return all > 0 ? std::clamp(slowest * static_cast<double>(workers.size()) / all - 1, 0.0, kMost)
                 : 0;
}

}  // namespace

Profiler::Profiler(World& world, const proto::RuntimeConfig& runtime) : world_(world) {
  // A lone process describes its whole host. Launched ranks describe what they were given.
  proto::RuntimeConfig whole = runtime;
  whole.clear_memory_gib();
  if (world.size() == 1) whole.clear_threads();
  device_ = OpenDevice(world, whole);
  int neighbours = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    neighbours += world.host(rank) == world.host(0) ? 1 : 0;
  }
  if (device_.is_gpu && world.size() == 1) {
    neighbours = static_cast<int>(FindCudaDevices().bus_ids.size());
  }
  cluster_ = TypicalCluster(device_.is_gpu);
  cluster_.set_format_version(cluster_.format_version());
  cluster_.set_name(world.host(0));
  cluster_.set_devices_per_host(neighbours * device_.threads);
  cluster_.set_memory_gib_per_device(
      std::ldexp(static_cast<double>(std::ranges::min(device_.memory_bytes)), -30) /
      device_.threads);
  cluster_.set_native_bf16(device_.all_have_bf16);
  MeasureLinks();
}

// On a CPU, as the rate of one core.
void Profiler::MeasurePeak(const ModelSpec& spec) {
  const std::unique_ptr<Backend> core = device_.is_gpu ? nullptr : MakeCpuBackend(1);
  if (core) core->Prepare(ExtentsOf(spec));
  Backend& backend = core ? *core : *device_.backend;
  const DType precision = spec.precision;
  const double tflops = 1e-12 * PeakFlops(backend, precision);
  precision == DType::kBf16 ? cluster_.mutable_peak()->set_bf16_tflops(tflops)
                            : cluster_.mutable_peak()->set_fp32_tflops(tflops);
}

// The slowest link of each kind counts.
void Profiler::MeasureLinks() {
  std::array<Link, 2> slowest = {};
  const std::array rates = {cluster_.mutable_within_host(), cluster_.mutable_between_hosts()};
  const auto kind_of = [&](const CheckedLink& checked) {
    return world_.host(checked.from) == world_.host(checked.to) ? 0 : 1;
  };
  for (const CheckedLink& checked : CheckLinks(world_, *device_.backend, *device_.transport)) {
    const int kind = kind_of(checked);
    Link& link = slowest[kind];
    link = {std::max(link.latency_seconds, checked.link.latency_seconds),
            std::max(link.seconds_per_byte, checked.link.seconds_per_byte)};
    rates[kind]->set_latency_microseconds(1e6 * link.latency_seconds);
    rates[kind]->set_gb_per_second(1e-9 / link.seconds_per_byte);
    rates[kind]->set_measured(true);
  }
  // Only on a GPU do the transfers that close a step have more of a link than the others.
  if (!device_.is_gpu) return;
  for (const CheckedLink& checked :
       CheckLinks(world_, *device_.backend, *device_.transport, {.closing = true})) {
    proto::LinkRates& link = *rates[kind_of(checked)];
    const double rate = 1e-9 / checked.link.seconds_per_byte;
    if (!link.has_closing_gb_per_second() || rate < link.closing_gb_per_second()) {
      link.set_closing_gb_per_second(rate);
    }
  }
}

void Profiler::AddSample(const Workload& workload, int world_size, double seconds) {
  constexpr double kBytesOnAllWorkers = 800e6;
  constexpr double kLeastBytes = 200e6;
  const proto::Config& whole = workload.config;
  const bool stands_in = world_.size() == 1 && !device_.is_gpu;
  const Allotment share = Allot(cluster_, whole.runtime(), world_size);
  const int workers = stands_in ? std::min(share.ranks_per_host, kMaxWorkers) : 1;
  const double bytes = device_.is_gpu
                           ? std::ldexp(cluster_.memory_gib_per_device(), 30) / 4
                           : std::max(kLeastBytes, kBytesOnAllWorkers / std::max(2, workers));

  proto::Sample sample;
  proto::Config& config = *sample.mutable_config();
  config = SampleConfig(workload, std::max(1, world_size / whole.pipeline().data_parallel()),
                        cluster_, bytes);
  config.mutable_runtime()->set_threads(stands_in ? share.threads : device_.threads);
  std::vector<UnitTimes> times;
  world_.Together(
      [&] {
        const int capacity = config.train().microbatch_tokens();
        const int pieces = config.model().vocab_size();
        // Made-up sequences stand in where the corpus does not suit the sample.
        const bool narrowed =
            capacity != whole.train().microbatch_tokens() || pieces != whole.model().vocab_size();
        const bool assumed = AssumesLength(whole, workload.corpus);
        const bool made_up = narrowed || assumed;
        const double length = workload.packing.sequences.target_length();
        if (made_up && WindowSlices(config.train()) == 1 && (assumed || length > kLongSentence)) {
          config.mutable_train()->set_sequence_tokens(
              std::clamp(static_cast<int>(length), 2, capacity));
        }
        const Corpus synthetic = SyntheticCorpus(pieces, workload.corpus.info.parallel(), capacity,
                                                 config.train().sequence_tokens());
        const Corpus& corpus = made_up ? synthetic : workload.corpus;
        const Examples& examples = *corpus.train;
        *sample.mutable_sequences() = MeasurePacking(config, corpus).sequences;
        times = stands_in
                    ? MeasureOnThreads(config, examples, workers, seconds)
                    : std::vector{UnitTimer(config, examples, *device_.backend).Measure(seconds)};
        MeasurePeak(SpecOf(config));
      },
      kWhat);
  if (!stands_in) times = GatherFromRanks(world_, times.front());
  for (const UnitTimes& one : times) {
    AddShare(one.costs, 1 / static_cast<double>(times.size()), *sample.mutable_costs());
  }
  sample.set_jitter(Jitter(times));
  if (device_.is_gpu) sample.mutable_costs()->set_packing_seconds_per_token(0);
  if (stands_in) {
    // Ranks of one host pass a message through shared memory: it is copied in, and copied out.
    cluster_.mutable_within_host()->set_gb_per_second(0.5e-9 /
                                                      sample.costs().copy_seconds_per_byte());
  }
  *cluster_.add_samples() = std::move(sample);
}

}  // namespace deeppipe
