#include "infer/scoring.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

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
std::unique_ptr<Examples> ReadInput(const proto::Manifest& manifest, const ScoringFiles& files) {
  if (manifest.config().model().encoder_layers() > 0) {
    return ReadScoringInput(files, manifest.corpus(), manifest.spm_model());
  }
  proto::CorpusInfo corpus = manifest.corpus();
  corpus.set_parallel(false);
  corpus.clear_target_languages();
  return ReadScoringInput({.target = files.target}, corpus, manifest.spm_model());
}

std::string Fingerprint(const Examples& examples) {
  Example all;
  for (int64_t line = 0; line < examples.size(); ++line) examples.AppendTo(line, all);
  return fmt::format("{} {}", Crc32(std::as_bytes(std::span(all.source))),
                     Crc32(std::as_bytes(std::span(all.target))));
}

}  // namespace

void Score(World& world, const ScoringRequest& request) {
  std::unique_ptr<Examples> examples;
  const StoredModel model(world, request.model, request.overrides,
                          [&](const proto::Manifest& manifest, proto::Config& config) {
                            // A pipe can be read only once.
                            if (!examples) examples = ReadInput(manifest, request.files);
                            FitLongestLine(*examples, request.files, config);
                          });
  world.RequireSame(Fingerprint(*examples), "input",
                    "give --src and --tgt as files that all hosts see");
  Evaluator(model.engine()).Run(*examples, [&](const Losses& losses) {
    if (!world.is_coordinator()) return;
    world.AwaitUser([&] { fmt::print("{:.6f}\t{}\n", -losses.nll, losses.tokens); });
  });
}

}  // namespace deeppipe
