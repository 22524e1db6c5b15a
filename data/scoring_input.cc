#include "data/scoring_input.h"

#include <optional>
#include <vector>

#include "data/prepare/pair_reader.h"
#include "data/stored_examples.h"
#include "data/vocabulary.h"
#include "runtime/error.h"

namespace deeppipe {

std::unique_ptr<Examples> ReadScoringInput(const ScoringFiles& files, const proto::CorpusInfo& info,
                                           const std::string& spm_model) {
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
  PairReader reader({.source = files.source, .target = files.target},
                    {.keeps_empty = true, .max_line_bytes = kMaxInputLineBytes});
  for (TextPair pair; reader.Next(pair);) {
    examples->Add({.source = info.parallel() ? side(tag, pair.source) : std::vector<int32_t>(),
                   .target = side(std::nullopt, pair.target)});
  }
  return examples;
}

}  // namespace deeppipe
