// `deeppipe export`
#include "store/export.h"

#include "engine/loading.h"
#include "engine/messages.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "store/stored_run.h"

namespace deeppipe {
namespace {

int Export(const Invocation& invocation) {
  World& world = invocation.world;
  world.Together([] { OpenStoredRun(FLAGS_model); }, "the checkpoint to open");
  ReadWeights(world, FLAGS_model, FLAGS_average,
              [&](const proto::Manifest& manifest, TensorSource read) {
                if (!world.is_coordinator()) return;
                ExportModel(manifest, read, FLAGS_out);
                Say(world, "exported step {} to {}", manifest.progress().step(), FLAGS_out);
              });
  return 0;
}

const CommandRegistration kExport({
    .name = "export",
    .summary = "Write a run's weights as safetensors, under torchscale's names.",
    .example = "deeppipe export --model=run --out=exported",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {"out", "DIR", "Receives model.safetensors, config.json and spm.model.", true},
              kAverageFlag},
    .all_ranks = true,
    .run = Export,
});

}  // namespace
}  // namespace deeppipe
