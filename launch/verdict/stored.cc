#include "launch/verdict/stored.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "launch/verdict/models.h"
#include "launch/verdict/runs.h"
#include "model/spec/spec.h"
#include "runtime/io/files.h"

namespace deeppipe::verdict {
namespace {

namespace fs = std::filesystem;

// Each is one line of ids.
Words Prompts() {
  Words prompts;
  for (const int length : {1, 20, kLongSequenceTokens + 3}) {
    std::vector<int> ids(length);
    for (int i = 0; i < length; ++i) ids[i] = 4 + (i * i + length) % 19;
    prompts.push_back(fmt::format("{}", fmt::join(ids, " ")));
  }
  return prompts;
}

// Runs `generate` or `score` on lines of ids, and returns the line that it prints for each.
Words Answers(Jobs& jobs, const std::string& name, const Words& command, const Words& lines) {
  const fs::path file = jobs.Scratch() / (name + ".ids");
  WriteFile(file, fmt::format("{}\n", fmt::join(lines, "\n")));
  const Ending& ending =
      jobs.Run(name, Join(Join({ThisProgram()}, command), {"--ids=" + file.string()}));
  ending.Require();
  Words answers;
  std::istringstream output(ending.output);
  for (std::string line; std::getline(output, line);) {
    const bool numbers = line.find_first_not_of("0123456789.e- \t") == std::string::npos;
    if (numbers && !line.empty()) answers.push_back(line);
  }
  if (answers.size() == lines.size()) return answers;
  throw std::runtime_error(fmt::format("{} lines in gave {} out; see {}", lines.size(),
                                       answers.size(), ending.log.string()));
}

}  // namespace

Finding Generation(Jobs& jobs) {
  if (!jobs.is_coordinator()) return {};
  const Words size = jobs.options().tiny ? Words{"model.hidden=64", "model.decoder_layers=1"}
                                         : Words{"model.kv_heads=2"};
  Job job = Smooth(jobs, "generation-model",
                   Join(Join(LlamaKeys(), size), {"train.steps=0", "runtime.device=cpu"}));
  job.gradients = false;
  job.saved_in = jobs.Scratch() / "generation";
  const std::string model = "--model=" + jobs.TrainAlone(job).string();
  const auto generate = [&](const std::string& way, const Words& more) {
    const Words command = {"generate", model, "train.microbatch_tokens=160"};
    return Answers(jobs, "generate-" + way, Join(command, more), Prompts());
  };
  const Words beam = {"--beam=2", jobs.options().tiny ? "--max_tokens=2" : "--max_tokens=20"};
  if (generate("fp32", Join(beam, {"runtime.device=cuda"})) !=
      generate("cpu", Join(beam, {"runtime.device=cpu"}))) {
    return {Status::kFailed, "in fp32, the GPU's tokens are not the CPU's; see generate-*.log"};
  }
  // Rounding may turn a near tie in bf16, so there the CPU scores the token that each has chosen.
  const Words chosen =
      Join(generate("bf16", {"--max_tokens=1", "runtime.device=cuda", "train.precision=bf16"}),
           generate("best", {"--max_tokens=1", "runtime.device=cpu"}));
  const Words scores =
      Answers(jobs, "generate-scores", {"score", model, "runtime.device=cpu"}, chosen);
  double loss = 0;
  for (size_t i = 0; i < scores.size() / 2; ++i) {
    loss = std::max(loss, std::stod(scores[i + scores.size() / 2]) - std::stod(scores[i]));
  }
  return {
      loss <= 0.1 ? Status::kPassed : Status::kFailed,
      fmt::format("fp32: the CPU's tokens; bf16: a choice {:.0e} nats below the CPU's (limit 1e-1)",
                  loss),
      {{"bf16_choice_error", loss}}};
}

Finding Moving(Jobs& jobs) {
  if (!jobs.is_coordinator()) return {};
  fs::path run;
  int steps = 0;
  for (const std::string device : {"cpu", "cuda", "cpu"}) {
    ++steps;
    Job job = Smooth(jobs, fmt::format("moving-{}", steps),
                     {"runtime.device=" + device, fmt::format("train.steps={}", steps)});
    job.saved_in = jobs.Scratch() / "moving";
    run = jobs.TrainAlone(job);
  }
  const Differences differences = Compare(
      run, jobs.TrainAlone(Smooth(jobs, "staying", {"runtime.device=cpu", "train.steps=3"})));
  return Closeness("a step each on the CPU, a GPU and the CPU", differences);
}

}  // namespace deeppipe::verdict
