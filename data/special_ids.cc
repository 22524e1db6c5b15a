#include "data/special_ids.h"

#include <algorithm>

namespace deeppipe {

std::vector<int32_t> EndsOf(const proto::CorpusInfo& info) {
  if (!info.has_ends()) return {info.eos_id()};
  return {info.ends().ids().begin(), info.ends().ids().end()};
}

proto::CorpusInfo DocumentsInModelsIds(const proto::CorpusInfo& corpus,
                                       const proto::CorpusInfo& model) {
  proto::CorpusInfo info = corpus;
  info.set_longest_side(model.longest_side());
  if (model.has_window()) info.set_window(model.window());
  if (model.has_sliding_window()) info.set_sliding_window(model.sliding_window());
  if (model.has_bos_id()) info.set_bos_id(model.bos_id());
  if (!model.has_ends()) return info;
  auto& ends = *info.mutable_ends()->mutable_ids() = model.ends().ids();
  if (std::ranges::count(ends, corpus.eos_id()) == 0) ends.Add(corpus.eos_id());
  return info;
}

proto::CorpusInfo InModelsIds(const proto::CorpusInfo& corpus, const proto::CorpusInfo& model,
                              int pieces) {
  using Language = proto::CorpusInfo::Language;
  proto::CorpusInfo info = corpus;
  info.set_vocab_size(model.vocab_size());
  info.set_eos_id(model.eos_id());
  info.set_unk_id(model.unk_id());
  if (model.has_longest_side()) info.set_longest_side(model.longest_side());
  const auto& known = model.target_languages();
  const bool one_target = corpus.target_languages_size() == 1;
  // Without tags there is nothing to keep, and the model simply learns to write the new language.
  if (!corpus.parallel() || (one_target && std::ranges::none_of(known, &Language::has_tag_id))) {
    return info;
  }

  *info.mutable_target_languages() = known;
  for (const Language& language : corpus.target_languages()) {
    if (std::ranges::find(known, language.name(), &Language::name) != known.end()) continue;
    Language& added = *info.add_target_languages() = language;
    if (language.has_tag_id() && language.tag_id() < pieces) continue;
    added.set_tag_id(info.vocab_size());
    info.set_vocab_size(info.vocab_size() + 1);
  }
  if (one_target) info.set_default_target(corpus.target_languages(0).name());
  return info;
}

}  // namespace deeppipe
