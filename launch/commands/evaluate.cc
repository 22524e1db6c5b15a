// `deeppipe evaluate`
#include <regex>

#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/error.h"
#include "train/report/progress.h"
#include "train/validation/evaluation.h"

DEFINE_string(skip_layers, "", "");

namespace deeppipe {
namespace {

Range SkippedLayers() {
  if (FLAGS_skip_layers.empty()) return {};
  const std::string text = FLAGS_skip_layers.substr(0, 30);
  std::smatch match;
  if (std::regex_match(text, match, std::regex(R"((\d{1,9})(?:-(\d{1,9}))?)"))) {
    const int first = std::stoi(match[1]);
    const int last = match[2].matched ? std::stoi(match[2]) : first;
    if (first <= last) return {first, last - first + 1};
  }
  throw UserError("--skip_layers cannot be \"{}\"; write the first layer and the last, as 10-19",
                  text);
}

int RunEvaluate(const Invocation& invocation) {
  World& world = invocation.world;
  EvaluationRequest request = {ChosenModel(), FLAGS_data, invocation.overrides};
  world.Together([&] { request.skipped_layers = SkippedLayers(); }, "the flags to be checked");
  const auto [step, validation] = EvaluateStoredModel(world, request);
  if (!world.is_coordinator()) return 0;
  fmt::print("{}\n", FLAGS_json ? ValidationJson(step, validation)
                                : fmt::format("step {}  {} tokens{}", step, validation.tokens,
                                              DescribeValidation(validation)));
  return 0;
}

const CommandRegistration kEvaluate({
    .name = "evaluate",
    .summary = "Give a model's loss, perplexity and bits a byte on a corpus's validation text.",
    .example = "mpirun -n 2 deeppipe evaluate --model=run --data=data",
    .flags = {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
              {"data", "DATA", "Prepared corpora of the model's vocabulary, with commas.", true},
              {"skip_layers", "FIRST-LAST",
               "Leave out these layers, counted from 0 in model order."},
              {"json", "", "Print the figures as metrics.jsonl has them."},
              kCheckpointFlag,
              kAverageFlag},
    .takes_overrides = true,
    .ranks = Ranks::kAll,
    .run = RunEvaluate,
});

}  // namespace
}  // namespace deeppipe
