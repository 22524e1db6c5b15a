// `deeppipe translate` and `deeppipe generate`
#include <algorithm>
#include <array>
#include <optional>

#include "infer/generator.h"
#include "infer/translate_lines.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/error.h"

DEFINE_string(input, "", "");
DEFINE_string(prompt, "", "");
DEFINE_int32(beam, 0, "");
DEFINE_int32(max_tokens, 0, "");
DEFINE_int32(nbest, 1, "");
DEFINE_double(temperature, deeppipe::Sampling().temperature, "");
DEFINE_double(top_p, deeppipe::Sampling().top_p, "");
DEFINE_uint64(seed, deeppipe::DecodingRequest().seed, "");
DEFINE_double(length_penalty, deeppipe::SearchOptions().length_penalty, "");

namespace deeppipe {
namespace {

// A temperature of 0 asks for the likeliest token, and not for sampling.
DecodingRequest RequestOf(const Invocation& invocation, int default_beam) {
  SearchOptions search = {.beam = std::max(default_beam, FLAGS_nbest),
                          .length_penalty = FLAGS_length_penalty,
                          .keep = FLAGS_nbest};
  if (IsGiven("temperature") || IsGiven("top_p")) {
    search.beam = 1;
    if (FLAGS_temperature != 0) search.sampling = {FLAGS_temperature, FLAGS_top_p};
  }
  invocation.world.Together(
      [] {
        if (!IsGiven("seed") || IsGiven("temperature") || IsGiven("top_p")) return;
        throw UserError(
            "--seed would be ignored by a search; give --temperature or --top_p to sample");
      },
      "the flags to be checked");
  if (IsGiven("beam")) search.beam = FLAGS_beam;
  return {.model = ChosenModel(),
          .overrides = invocation.overrides,
          .search = search,
          .seed = FLAGS_seed,
          .max_tokens = IsGiven("max_tokens") ? std::optional(FLAGS_max_tokens) : std::nullopt};
}

int RunTranslate(const Invocation& invocation) {
  TranslateLines(invocation.world, RequestOf(invocation, 5),
                 {.input = FLAGS_input == "-" ? "" : FLAGS_input,
                  .language = FLAGS_to,
                  .as_list = IsGiven("nbest")});
  return 0;
}

int RunGenerate(const Invocation& invocation) {
  invocation.world.Together(
      [] {
        if (std::ranges::count_if(std::array{"prompt", "input", "ids"}, IsGiven) <= 1) return;
        throw UserError("--prompt, --input and --ids each give the prompts; keep one of them");
      },
      "the flags to be checked");
  Generate(invocation.world, RequestOf(invocation, 1),
           {.prompt = FLAGS_prompt,
            .file = FLAGS_ids.empty() ? FLAGS_input : FLAGS_ids,
            .has_ids = !FLAGS_ids.empty(),
            .as_json = FLAGS_json});
  return 0;
}

constexpr Flag kPenaltyFlag = {"length_penalty", "X",
                               "Rank by log-probability / length^X (default 1)."};
constexpr Flag kTemperatureFlag = {"temperature", "T",
                                   "Sample each token, with the logits divided by T."};
constexpr Flag kTopFlag = {"top_p", "P", "Sample from the likeliest tokens that together have P."};
constexpr Flag kSeedFlag = {"seed", "S", "Of the sampling (default 1)."};

const CommandRegistration kTranslate({
    .name = "translate",
    .summary = "Translate each line by beam search or by sampling, to standard output.",
    .example = "deeppipe translate --model=run --input=test.de > test.out",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {"input", "FILE", "Sentences, one a line (default: standard input)."},
              {"beam", "N", "Hypotheses to keep (default 5). 1 is greedy."},
              {"to", "LANG", "The target language, if the model has several."},
              {"nbest", "K", "Print K translations of each line, as LINE<tab>SCORE<tab>TEXT."},
              kPenaltyFlag,
              kTemperatureFlag,
              kTopFlag,
              kSeedFlag,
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
    .summary = "Continue prompts with a language model.",
    .example = "deeppipe generate --model=run --prompt='Two dogs'",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {.name = "prompt",
               .value = "TEXT",
               .help = "The text's start, which is printed too.",
               .may_be_empty = true},
              {"input", "FILE", "Several prompts: one a line, or the texts of a .jsonl file."},
              {"ids", "FILE", "Prompts as lines of token ids, which are continued with ids."},
              {"json", "", "Print each prompt and its continuation as one line of JSON."},
              {"beam", "N", "Hypotheses to keep (default 1, which is greedy)."},
              kPenaltyFlag,
              kTemperatureFlag,
              kTopFlag,
              kSeedFlag,
              {"max_tokens", "N", "The most to add, with the end of sentence (default 200)."},
              kCheckpointFlag,
              kAverageFlag},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = RunGenerate,
});

}  // namespace
}  // namespace deeppipe
