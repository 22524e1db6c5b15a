// `deeppipe translate` and `deeppipe generate`
#include "infer/translator.h"
#include "launch/command.h"
#include "launch/flags.h"

DEFINE_string(input, "", "");
DEFINE_string(prompt, "", "");
DEFINE_int32(beam, 0, "");
DEFINE_int32(max_tokens, 0, "");
DEFINE_double(length_penalty, deeppipe::SearchOptions().length_penalty, "");

namespace deeppipe {
namespace {

template <typename Value>
Value OrDefault(const char* flag, Value value, Value fallback) {
  return gflags::GetCommandLineFlagInfoOrDie(flag).is_default ? fallback : value;
}

int RunTranslate(const Invocation& invocation) {
  Translate(invocation.world,
            {.model = FLAGS_model,
             .overrides = invocation.overrides,
             .average = FLAGS_average,
             .search = {OrDefault("beam", FLAGS_beam, 5), FLAGS_length_penalty},
             .max_tokens = FLAGS_max_tokens},
            FLAGS_input == "-" ? "" : FLAGS_input, FLAGS_to);
  return 0;
}

int RunGenerate(const Invocation& invocation) {
  Generate(invocation.world,
           {.model = FLAGS_model,
            .overrides = invocation.overrides,
            .average = FLAGS_average,
            .search = {OrDefault("beam", FLAGS_beam, 1), FLAGS_length_penalty},
            .max_tokens = OrDefault("max_tokens", FLAGS_max_tokens, 200)},
           FLAGS_prompt);
  return 0;
}

constexpr Flag kPenaltyFlag = {"length_penalty", "X",
                               "Rank by log-probability / length^X (default 1)."};

const CommandRegistration kTranslate({
    .name = "translate",
    .summary = "Translate each line by beam search, to standard output.",
    .example = "deeppipe translate --model=run --input=test.de > test.out",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {"input", "FILE", "Sentences, one a line (default: standard input)."},
              {"beam", "N", "Hypotheses to keep (default 5). 1 is greedy."},
              {"to", "LANG", "The target language, if the model has several."},
              kPenaltyFlag,
              {"max_tokens", "N", "The longest output (default: twice the source, plus 10)."},
              kAverageFlag},
    .takes_overrides = true,
    .all_ranks = true,
    .run = RunTranslate,
});

const CommandRegistration kGenerate({
    .name = "generate",
    .summary = "Continue a prompt with a language model.",
    .example = "deeppipe generate --model=run --prompt='Two dogs'",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {.name = "prompt",
               .value = "TEXT",
               .help = "The sentence's start, which is printed too.",
               .may_be_empty = true},
              {"beam", "N", "Hypotheses to keep (default 1, which is greedy)."},
              kPenaltyFlag,
              {"max_tokens", "N", "The most to add, with the end of sentence (default 200)."},
              kAverageFlag},
    .takes_overrides = true,
    .all_ranks = true,
    .run = RunGenerate,
});

}  // namespace
}  // namespace deeppipe
