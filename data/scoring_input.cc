#include "data/scoring_input.h"

#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "data/model_input.h"
#include "data/prepare/pair_reader.h"
#include "data/stored_examples.h"
#include "data/vocabulary.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

std::unique_ptr<Examples> ReadIds(const std::filesystem::path& path, int vocab_size) {
  auto examples = std::make_unique<StoredExamples>();
  for (const std::vector<int32_t>& ids : ReadIdLines(path, vocab_size)) {
    examples->Add(ids.size() < 2
                      ? Example{}
                      : Example{.target = {ids.begin() + 1, ids.end()}, .openers = {ids[0]}});
  }
  return examples;
}

}  // namespace

std::unique_ptr<Examples> ReadScoringInput(const ScoringFiles& files, const proto::CorpusInfo& info,
                                           const std::string& spm_model) {
  if (files.has_ids) return ReadIds(files.target, info.vocab_size());
  if (info.parallel() == files.source.empty()) {
    throw UserError("{}", info.parallel() ? "the model translates, so it needs --src=FILE too"
                                          : "the model knows one language; leave out --src");
  }
  const Vocabulary vocabulary(spm_model, "the model's spm.model");
  const std::optional<int32_t> tag = TargetTag(info, files.target_language);
  const auto side = [&](std::optional<int32_t> first, const std::string& text) {
    return FrameSide(first, vocabulary.Encode(CleanText(text)), info.eos_id());
  };
  auto examples = std::make_unique<StoredExamples>();
  if (info.documents()) {
    for (const auto& [prompt, text] : ReadTexts(files.target)) {
      Example example;
      if (!prompt.empty()) example.target = vocabulary.EncodeExactly(prompt);
      example.unscored.resize(example.target.size());
      std::iota(example.unscored.begin(), example.unscored.end(), 0);
      const std::vector<int32_t> ids = vocabulary.EncodeExactly(text, !prompt.empty());
      example.Append({.target = FrameSide({}, ids, info.eos_id())});
      examples->Add(std::move(example));
    }
    return examples;
  }
  PairReader reader({.source = files.source, .target = files.target},
                    {.keeps_empty = true, .max_line_bytes = kMaxInputLineBytes});
  for (TextPair pair; reader.Next(pair);) {
    examples->Add({.source = info.parallel() ? side(tag, pair.source) : std::vector<int32_t>(),
                   .target = side(std::nullopt, pair.target)});
  }
  return examples;
}

}  // namespace deeppipe
