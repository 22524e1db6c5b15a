#include "infer/scoring.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>

#include "data/special_ids.h"
#include "data/stored_examples.h"
#include "engine/evaluator.h"
#include "infer/stored_model.h"
#include "model/config.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

constexpr int kNoWindow = std::numeric_limits<int>::max();

// Every line gets a score, so the micro-batch grows to hold the longest part of one.
int CapacityFor(const Examples& lines, const ScoringFiles& files, int window, int capacity) {
  for (int64_t line = 0; line < lines.size(); ++line) {
    const auto [source, target] = lines.Lengths(line);
    const int longest = std::max(source, std::min(target, window));
    if (longest <= capacity) continue;
    try {
      proto::Config trial;
      ApplyOverride(fmt::format("train.microbatch_tokens={}", capacity = longest), trial);
    } catch (const UserError& error) {
      throw UserError("{}:{}: the line is too long for any micro-batch ({}); split it",
                      (source > target ? files.source : files.target).string(), line + 1,
                      error.what());
    }
  }
  return capacity;
}

// A run's own window comes first, so that a score is what its validation would give.
int ScoringWindow(const proto::Manifest& manifest, const proto::Config& keys,
                  const proto::Config& config) {
  const std::optional<int> window = WindowOf(manifest, keys);
  if (!window) return kNoWindow;
  return config.train().has_sequence_tokens() ? config.train().sequence_tokens() : *window;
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
  if (!files.target_language.empty() && !manifest.corpus().parallel()) {
    throw UserError("--to would be ignored, since {} is a language model; leave it out",
                    request.model.run.string());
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

// Each window opens with the token before it. A line without a target has none.
StoredExamples WindowsOf(const Examples& lines, int window, int32_t opener) {
  StoredExamples windows;
  for (int64_t line = 0; line < lines.size(); ++line) {
    Example whole;
    lines.AppendTo(line, whole);
    if (whole.openers.empty()) whole.openers = {opener};
    const std::span<const int32_t> target = whole.target;
    for (size_t first = 0; first < target.size(); first += window) {
      const auto own = target.subspan(first, std::min<size_t>(window, target.size() - first));
      Example part = {whole.source,
                      {own.begin(), own.end()},
                      first == 0 ? whole.openers : std::vector{target[first - 1]}};
      for (const size_t place : whole.unscored) {
        if (place >= first && place < first + own.size())
          part.unscored.push_back(static_cast<int32_t>(place - first));
      }
      windows.Add(std::move(part));
    }
  }
  return windows;
}

}  // namespace

void Score(World& world, const ScoringRequest& request) {
  std::unique_ptr<Examples> lines;
  int window = 0;
  const auto prepare = [&](const proto::Manifest& manifest, const proto::Config& keys,
                           const proto::Config& config) {
    window = ScoringWindow(manifest, keys, config);
    // A pipe can be read only once.
    if (!lines) lines = ReadInput(manifest, request);
    const proto::TrainConfig& train = config.train();
    const int tokens = train.microbatch_tokens();
    const int whole = CapacityFor(*lines, request.files, window, tokens);
    // Slices need room for every layer's keys and values, so only the user's key asks for them.
    const bool sliced = keys.train().has_microbatch_tokens() && whole > tokens &&
                        window != kNoWindow && window % tokens == 0;
    const int slices = sliced ? window / tokens : WindowSlices(manifest.config().train());
    const auto windows = static_cast<int>(CeilDiv(train.microbatches(), slices));
    return sliced ? StoredModel::Batches{{window, windows}, slices}
                  : StoredModel::Batches{{whole, windows}};
  };
  const StoredModel model(world, request.model, request.overrides,
                          {"score", {"train.sequence_tokens", "pipeline.data_parallel"}, prepare});
  world.RequireSame(Fingerprint(*lines), "input", "give the input as files that all hosts see");
  int64_t line = 0;
  Losses sum;
  int64_t windows_done = 0;  // Of the line.
  const auto print_whole_lines = [&] {
    for (; line < lines->size() && CeilDiv(lines->Lengths(line).target, window) == windows_done;
         ++line, sum = {}, windows_done = 0) {
      if (!world.is_coordinator()) continue;
      world.AwaitUser([&] { fmt::print("{:.6f}\t{}\n", 0 - sum.nll, sum.tokens); });
    }
  };
  print_whole_lines();
  const StoredExamples windows = WindowsOf(*lines, window, OpenerOf(model.manifest().corpus()));
  Evaluator(model.engine()).Run(windows, [&](const Losses& losses) {
    sum.nll += losses.nll;
    sum.tokens += losses.tokens;
    ++windows_done;
    print_whole_lines();
  });
}

}  // namespace deeppipe
