// `deeppipe train`
#include <filesystem>

#include "engine/input.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "launch/output_file.h"
#include "launch/stop_signals.h"
#include "parallel/simulate/trace.h"
#include "runtime/error.h"
#include "store/run_folder.h"
#include "train/report/gradient_export.h"
#include "train/training_run.h"

DEFINE_string(cluster, "", "");
DEFINE_string(gradients, "", "");
DEFINE_string(trace, "", "");
DEFINE_bool(time_operations, false, "");

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

constexpr int kExitStopped = 75;  // EX_TEMPFAIL: run the same command again.

void CheckSideOutput(const fs::path& file, std::string_view flag, std::string_view mark) {
  if (file.empty()) return;
  const auto full = [](const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); };
  const bool in_run = full(file).parent_path() / "" == full(FLAGS_out) / "";
  if (in_run && RunFolder::Files().contains(file.filename())) {
    throw UserError("{}={} is one of the run's own files; choose another name", flag,
                    file.string());
  }
  // The run's folder may be yet to come.
  if (in_run && !fs::exists(FLAGS_out)) return;
  CheckOutputFile(file, flag, mark, {FLAGS_config, FLAGS_cluster});
}

int Train(const Invocation& invocation) {
  TrainingRequest request = {.data = FLAGS_data,
                             .out = FLAGS_out,
                             .gradients = FLAGS_gradients,
                             .cluster = FLAGS_cluster,
                             .trace = FLAGS_trace,
                             .time_operations = FLAGS_time_operations,
                             .stop_requested = StopSignalled};
  World& world = invocation.world;
  if (world.is_coordinator()) AnnounceStops();
  world.Together(
      [&] {
        request.config = ReadConfig(FLAGS_config, invocation.overrides);
        request.arguments = ReadConfig("", invocation.overrides);
        if (!world.is_coordinator()) return;
        CheckSideOutput(request.trace, "--trace", TraceMarkOf(request.trace));
        CheckSideOutput(request.gradients, "--gradients", kGradientsMark);
      },
      "the config to be read");
  world.set_timeout_seconds(request.config.runtime().timeout_seconds());
  if (RunTraining(world, request) == TrainingOutcome::kFinished) return 0;
  if (request.config.train().save()) return kExitStopped;
  throw SharedError("the run was stopped, and train.save=false leaves nothing to resume", false);
}

const CommandRegistration kTrain({
    .name = "train",
    .summary = "Train a model, or resume the run in --out.",
    .example = "mpirun -n 2 deeppipe train --data=data --out=run model.encoder_layers=500 \\\n"
               "      model.decoder_layers=500 train.steps=200",
    .flags = {{"config", "FILE.txtpb", "Config keys; key=value arguments override them."},
              {"data", "DATA",
               "The --out of `deeppipe prepare`, several with commas, or `synthetic` for timing.",
               true},
              {"out", "RUN", "The run's folder: config, checkpoints and metrics.", true},
              {"gradients", "FILE", "Write the last step's raw gradients, as safetensors."},
              {"cluster", "FILE.txtpb", "Plan by the costs that `deeppipe profile` measured."},
              {"trace", "FILE",
               "Write the last step's timeline: a picture if FILE is .svg, else JSON."},
              {"time_operations", "", "Print each operation's time and rate, beside the ceiling."}},
    .takes_overrides = true,
    .lists_keys = true,
    .ranks = Ranks::kAll,
    .before_start = CatchStopSignals,
    .run = Train,
});

}  // namespace
}  // namespace deeppipe
