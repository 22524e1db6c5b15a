// `deeppipe import`
#include "store/import.h"

#include "engine/messages.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/io/ticker.h"

DEFINE_string(from, "", "");

namespace deeppipe {
namespace {

int Import(const Invocation& invocation) {
  const Ticker ticker("importing");
  for (const std::string& name : ImportModel(FLAGS_from, FLAGS_out)) {
    Warn(invocation.world, "the model has no use for the tensor {}", name);
  }
  Say(invocation.world, "imported {} as step 0 of {}", FLAGS_from, FLAGS_out);
  return 0;
}

const CommandRegistration kImport({
    .name = "import",
    .summary = "Make a run of exported weights: ours, torchscale's, or a Llama, Qwen or Mistral.",
    .example = "deeppipe import --from=exported --out=run",
    .flags = {{"from", "DIR", "Holds model.safetensors, config.json and the vocabulary.", true},
              {"out", "RUN", "The new run's folder.", true}},
    .run = Import,
});

}  // namespace
}  // namespace deeppipe
