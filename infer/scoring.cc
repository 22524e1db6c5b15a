#include "infer/scoring.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "data/stored_examples.h"
#include "engine/evaluator.h"
#include "infer/stored_model.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

// Every line gets a score, so the micro-batch grows to hold the longest.
void FitLongestLine(const Examples& examples, const ScoringFiles& files, proto::Config& config) {
  for (int64_t line = 0; line < examples.size(); ++line) {
    const auto [source, target] = examples.Lengths(line);
    if (std::max(source, target) <= config.train().microbatch_tokens()) continue;
    try {
      ApplyOverride(fmt::format("train.microbatch_tokens={}", std::max(source, target)), config);
    } catch (const UserError& error) {
      throw UserError("{}:{}: the line is too long for any micro-batch ({}); split it",
                      (source > target ? files.source : files.target).string(), line + 1,
                      error.what());
    }
  }
}

// A language model reads the target alone, whatever its corpus was.
std::unique_ptr<Examples> ReadInput(const proto::Manifest& manifest,
                                    const ScoringRequest& request) {
  const ScoringFiles& files = request.files;
  if (!files.has_ids) RequireVocabulary(manifest, request.model.run);
  if (manifest.config().model().encoder_layers() > 0) {
    if (files.has_ids)
      throw UserError("--ids is for a language model; give a translator --src and --tgt");
    return ReadScoringInput(files, manifest.corpus(), manifest.spm_model());
  }
  proto::CorpusInfo corpus = manifest.corpus();
  corpus.set_parallel(false);
  corpus.clear_target_languages();
  return ReadScoringInput({.target = files.target, .has_ids = files.has_ids}, corpus,
                          manifest.spm_model());
}

std::string Fingerprint(const Examples& examples) {
  Example all;
  for (int64_t line = 0; line < examples.size(); ++line) examples.AppendTo(line, all);
  return fmt::format("{} {} {}", Crc32(std::as_bytes(std::span(all.source))),
                     Crc32(std::as_bytes(std::span(all.openers))),
                     Crc32(std::as_bytes(std::span(all.target))));
}

StoredExamples WithTargets(const Examples& examples) {
  StoredExamples kept;
  for (int64_t line = 0; line < examples.size(); ++line) {
    Example example;
    examples.AppendTo(line, example);
    if (!example.target.empty()) kept.Add(std::move(example));
  }
  return kept;
}

}  // namespace

void Score(World& world, const ScoringRequest& request) {
  std::unique_ptr<Examples> examples;
  const StoredModel model(world, request.model, request.overrides,
                          [&](const proto::Manifest& manifest, proto::Config& config) {
                            // A pipe can be read only once.
                            if (!examples) examples = ReadInput(manifest, request);
                            FitLongestLine(*examples, request.files, config);
                          });
  world.RequireSame(Fingerprint(*examples), "input", "give the input as files that all hosts see");
  int64_t line = 0;
  const auto print = [&](double log_probability, int64_t tokens) {
    ++line;
    if (!world.is_coordinator()) return;
    world.AwaitUser([&] { fmt::print("{:.6f}\t{}\n", log_probability, tokens); });
  };
  const auto print_empty_lines = [&] {
    while (line < examples->size() && examples->Lengths(line).target == 0) print(0, 0);
  };
  print_empty_lines();
  Evaluator(model.engine()).Run(WithTargets(*examples), [&](const Losses& losses) {
    print(-losses.nll, losses.tokens);
    print_empty_lines();
  });
}

}  // namespace deeppipe
