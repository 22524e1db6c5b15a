// `deeppipe translate` and `deeppipe generate`
#include <optional>

#include "infer/generator.h"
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

bool IsGiven(const char* flag) { return !gflags::GetCommandLineFlagInfoOrDie(flag).is_default; }

DecodingRequest RequestOf(const Invocation& invocation, int default_beam) {
  return {.model = ChosenModel(),
          .overrides = invocation.overrides,
          .search = {IsGiven("beam") ? FLAGS_beam : default_beam, FLAGS_length_penalty},
          .max_tokens = IsGiven("max_tokens") ? std::optional(FLAGS_max_tokens) : std::nullopt};
}

int RunTranslate(const Invocation& invocation) {
  Translate(invocation.world, RequestOf(invocation, 5), FLAGS_input == "-" ? "" : FLAGS_input,
            FLAGS_to);
  return 0;
}

int RunGenerate(const Invocation& invocation) {
  Generate(invocation.world, RequestOf(invocation, 1), FLAGS_prompt);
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
              {"max_tokens", "N",
               "The longest output (default: longer than any that the model has learnt)."},
              kCheckpointFlag,
              kAverageFlag},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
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
              kCheckpointFlag,
              kAverageFlag},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = RunGenerate,
});

}  // namespace
}  // namespace deeppipe
