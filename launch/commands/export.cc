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
  const OutputFolder out(FLAGS_out);
  int64_t step = 0;
  UseStoredRun(world, ChosenModel(), [&](StoredRun& stored) {
    ReadTogether(world, [&] { ExportModel(stored, out); });
    step = stored.manifest().progress().step();
  });
  Say(world, "exported step {} to {}", step, FLAGS_out);
  return 0;
}

const CommandRegistration kExport({
    .name = "export",
    .summary = "Write a run's weights as safetensors, under torchscale's names.",
    .example = "deeppipe export --model=run --out=exported",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {"out", "DIR", "Receives model.safetensors, config.json and spm.model.", true},
              kCheckpointFlag,
              kAverageFlag},
    .run = Export,
});

}  // namespace
}  // namespace deeppipe
