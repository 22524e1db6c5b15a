// `deeppipe score`

#include "infer/scoring.h"
#include "launch/command.h"
#include "launch/flags.h"

DEFINE_string(src, "", "");
DEFINE_string(tgt, "", "");

namespace deeppipe {
namespace {

int RunScore(const Invocation& invocation) {
  Score(invocation.world, {.model = ChosenModel(),
                           .overrides = invocation.overrides,
                           .files = {FLAGS_src, FLAGS_tgt, FLAGS_to}});
  return 0;
}

const CommandRegistration kScore({
    .name = "score",
    .summary = "Print each target's log-probability in nats, and its token count.",
    .example = "deeppipe score --model=run --src=test.de --tgt=test.en",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {"src", "FILE", "Source sentences, one a line. A language model ignores them."},
              {"tgt", "FILE", "Target sentences, one a line.", true},
              {"to", "LANG", "The target language, if the model has several."},
              kCheckpointFlag,
              kAverageFlag},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = RunScore,
});

}  // namespace
}  // namespace deeppipe
