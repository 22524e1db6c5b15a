// `deeppipe profile`: measures these machines, and writes a cluster file.
#include <fmt/format.h>

#include "engine/device.h"
#include "engine/input.h"
#include "engine/planning/costs.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "launch/output_file.h"
#include "runtime/error.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "study/forecast/profiler.h"
#include "train/idle_keys.h"

DEFINE_double(seconds, 3, "");

#include <utility>

namespace deeppipe {
namespace {

constexpr std::string_view kHeading =
    "# Measured by `deeppipe profile`; see proto/cluster.proto.\n";

void PrintSample(const proto::Sample& sample) {
  const proto::Config& config = sample.config();
  const proto::Costs& costs = sample.costs();
  fmt::print("{}/{}/{}, {} pieces, {} tokens, {}, {} thread(s)\n", config.model().hidden(),
             config.model().ffn(), config.model().heads(), config.model().vocab_size(),
             config.train().microbatch_tokens(), config.train().precision(),
             config.runtime().threads());
  fmt::print("{:<14}{:>10}{:>10}{:>10}{:>10}{:>12}\n", "microseconds", "F", "B", "W", "BW",
             "recomputed");
  for (const auto& [name, seconds] : {std::pair("embedding", costs.embedding()),
                                      {"encoder layer", costs.encoder_layer()},
                                      {"decoder layer", costs.decoder_layer()},
                                      {"head", costs.head()}}) {
    if (!seconds.has_forward()) continue;
    fmt::print("{:<14}{:>10.1f}{:>10.1f}{:>10.1f}{:>10.1f}{:>12.1f}\n", name,
               1e6 * seconds.forward(), 1e6 * seconds.input_gradient(),
               1e6 * seconds.weight_gradient(), 1e6 * seconds.backward(),
               1e6 * seconds.recomputed());
  }
  fmt::print("optimizer: {:.3g} ns a parameter; jitter between ranks: {:.1f}%\n\n",
             1e9 * costs.optimizer_seconds_per_parameter(), 100 * sample.jitter());
}

void PrintLink(std::string_view name, const proto::LinkRates& link) {
  fmt::print("{}: {:.3g} us, {:.3g} GB/s{}\n", name, link.latency_microseconds(),
             link.gb_per_second(),
             link.measured() ? "" : " (assumed; to measure it, launch ranks on both ends)");
}

int Profile(const Invocation& invocation) {
  constexpr double kLongest = 300;
  World& world = invocation.world;
  proto::Config keys;
  world.Together(
      [&] {
        if (!(FLAGS_seconds >= 0 && FLAGS_seconds <= kLongest)) {
          throw UserError("--seconds must be from 0 to {}", kLongest);
        }
        keys = ReadConfig(FLAGS_config, invocation.overrides);
        if (world.is_coordinator()) CheckOutputFile(FLAGS_out, "--out", kHeading, {FLAGS_config});
      },
      "the config to be read");
  const bool on_gpu = RunsOnGpus(world, keys.runtime());
  Workload workload;
  world.Together(
      [&] {
        Input input = DescribeInput(keys, FLAGS_data, on_gpu);
        RefuseIdleArguments(input, ReadConfig("", invocation.overrides), /*only_plans=*/true);
        workload = MeasureWorkload(std::move(input));
      },
      "the corpus to be read");
  Profiler profiler(world, workload.config.runtime());
  const proto::Cluster& cluster = profiler.cluster();
  profiler.AddSample(workload, world.size(), FLAGS_seconds);
  // A lone process has timed one rank on all cores. A pipeline would put a rank on each.
  if (world.size() == 1 && !OnGpu(cluster) && cluster.devices_per_host() > 1 &&
      workload.config.runtime().threads() == 0) {
    profiler.AddSample(workload, cluster.devices_per_host(), FLAGS_seconds);
  }
  if (!world.is_coordinator()) return 0;
  WriteFile(FLAGS_out, std::string(kHeading) + ToText(cluster));
  for (const proto::Sample& sample : cluster.samples()) PrintSample(sample);
  PrintLink("within a host", cluster.within_host());
  PrintLink("between hosts", cluster.between_hosts());
  return 0;
}

const CommandRegistration kProfile({
    .name = "profile",
    .summary = "Measure the model's units and the links here, and write a cluster file.",
    .example = "mpirun -n 2 deeppipe profile --out=cluster.txtpb model.hidden=128 model.ffn=512",
    .flags = {{"config", "FILE.txtpb", "Config keys; key=value arguments override them."},
              {"data", "DATA", "The corpus, for its vocabulary and sentence lengths."},
              {"out", "CLUSTER.txtpb", "The file to write, for --cluster of plan and train.", true},
              {"seconds", "S", "How long to measure each sample (default 3)."}},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = Profile,
});

}  // namespace
}  // namespace deeppipe
