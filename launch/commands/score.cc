// `deeppipe score`

#include "infer/scoring.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/error.h"

DEFINE_string(src, "", "");
DEFINE_string(tgt, "", "");

namespace deeppipe {
namespace {

int RunScore(const Invocation& invocation) {
  const bool has_ids = !FLAGS_ids.empty();
  invocation.world.Together(
      [&] {
        if (has_ids ? FLAGS_tgt.empty() && FLAGS_src.empty() : !FLAGS_tgt.empty()) return;
        throw UserError(
            "score needs --tgt=FILE, or else --ids=FILE alone; see `deeppipe score --help`");
      },
      "the flags to be checked");
  Score(invocation.world,
        {.model = ChosenModel(),
         .overrides = invocation.overrides,
         .files = {FLAGS_src, has_ids ? FLAGS_ids : FLAGS_tgt, FLAGS_to, has_ids}});
  return 0;
}

const CommandRegistration kScore({
    .name = "score",
    .summary = "Print each target's log-probability in nats, and its token count.",
    .example = "deeppipe score --model=run --src=test.de --tgt=test.en",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {"src", "FILE", "Source sentences, one a line. A language model ignores them."},
              {"tgt", "FILE",
               "Target sentences, one a line. A model of documents also takes .jsonl."},
              {"ids", "FILE",
               "In place of text, lines of token ids. All but each line's first are scored."},
              {"to", "LANG", "The target language, if the model has several."},
              kCheckpointFlag,
              kAverageFlag},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = RunScore,
});

}  // namespace
}  // namespace deeppipe
