#include "infer/translator.h"

#include <algorithm>
#include <utility>

#include "data/batching/shuffle.h"
#include "infer/passages.h"
#include "runtime/error.h"

namespace deeppipe {

Translator::Translator(const DecoderRoom& room, TranslatorOptions options)
    : options_(std::move(options)),
      capacity_(room.engine.evaluation().spec.capacity),
      decoder_(room, options_.eos, OptionsOfBatches()) {}

// Each sample is a search of its own.
BatchOptions Translator::OptionsOfBatches() const {
  SearchOptions search = options_.search;
  search.gives_text = [this](int32_t token) { return options_.vocabulary.GivesText(token); };
  if (search.sampling) search.keep = 1;
  return {search, Limited(capacity_)};
}

// The user's limit, or else this one.
int Translator::Limited(int tokens) const {
  return std::min(options_.max_tokens.value_or(tokens), capacity_);
}

// A model drops most of a source that is far longer than any that it has learnt from.
void Translator::AddPrompts(const Source& source, std::vector<Prompt>& prompts) const {
  const Vocabulary& vocabulary = options_.vocabulary;
  const int learnt = options_.longest_learnt;
  const int frame = source.tag ? 2 : 1;
  std::vector<std::vector<int32_t>> passages;
  if (std::ssize(source.pieces) + frame > std::min(learnt * 3 / 2, capacity_)) {
    const auto fits = [&](std::string_view passage) {
      return std::ssize(vocabulary.Encode(passage)) + frame <= std::min(learnt, capacity_);
    };
    for (const std::string_view passage : Passages(source.text, fits)) {
      passages.push_back(vocabulary.Encode(passage));
    }
  } else if (!source.pieces.empty()) {
    passages.push_back(source.pieces);
  }
  for (int sample = 0; sample < samples(); ++sample) {
    for (size_t i = 0; i < passages.size(); ++i) {
      if (std::ssize(passages[i]) + frame > capacity_) {
        throw SharedError(
            fmt::format(
                "train.microbatch_tokens={} cannot hold one character of the input; raise it",
                capacity_),
            /*bad_input=*/true);
      }
      prompts.push_back({.source = FrameSide(source.tag, passages[i], options_.eos),
                         .prefix = {options_.eos},
                         .key = MixWords(MixWords(source.key, sample), i)});
    }
  }
}

// A search sets its cache aside in advance. So each first gets room for a translation of the usual
// length, and only those that run out of it are repeated with more.
std::vector<SearchResult> Translator::Complete(std::vector<Prompt>& prompts) {
  const auto usual = [](const Prompt& prompt) {
    return UsualTranslationTokens(static_cast<int>(prompt.source.size()));
  };
  const auto most = [&](const Prompt& prompt) {
    return Limited(std::max(usual(prompt), 2 * options_.longest_learnt));
  };
  for (Prompt& prompt : prompts) prompt.max_tokens = std::min(usual(prompt), most(prompt));
  std::vector<SearchResult> results = decoder_.Complete(prompts);
  std::vector<Prompt> again;
  std::vector<size_t> places;
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (!results[i].reached_limit || prompts[i].max_tokens == most(prompts[i])) continue;
    again.emplace_back(prompts[i]).max_tokens = most(prompts[i]);
    places.push_back(i);
  }
  std::vector<SearchResult> longer = decoder_.Complete(again);
  for (size_t i = 0; i < places.size(); ++i) results[places[i]] = std::move(longer[i]);
  return results;
}

// The best ways to take one completion of each passage.
std::vector<Translation> Translator::Join(std::span<const SearchResult> passages) const {
  std::vector<Translation> best(1);
  for (const SearchResult& passage : passages) {
    const auto score = [&](std::pair<size_t, size_t> way) {
      return best[way.first].score +
             passage.best[way.second].score / static_cast<double>(passages.size());
    };
    const auto keep = static_cast<size_t>(options_.search.keep);
    std::vector<std::pair<size_t, size_t>> ways;
    for (size_t i = 0; i < best.size(); ++i) {
      for (size_t j = 0; j < std::min(passage.best.size(), keep / (i + 1)); ++j) {
        ways.emplace_back(i, j);
      }
    }
    std::ranges::stable_sort(ways, std::greater(), score);
    ways.resize(std::min(ways.size(), keep));
    std::vector<Translation> longer;
    for (const auto& way : ways) {
      const Translation& before = best[way.first];
      const Completion& added = passage.best[way.second];
      const char* gap = &passage == passages.data() ? "" : " ";
      longer.push_back({before.text + gap + options_.vocabulary.Decode(added.tokens), score(way),
                        before.cut || added.cut});
    }
    best = std::move(longer);
  }
  return best;
}

std::vector<std::vector<Translation>> Translator::Translate(std::span<const Source> sources) {
  std::vector<Prompt> prompts;
  std::vector<size_t> passages;  // Of each source.
  for (const Source& source : sources) {
    const size_t before = prompts.size();
    AddPrompts(source, prompts);
    passages.push_back((prompts.size() - before) / samples());
  }
  const std::vector<SearchResult> results = Complete(prompts);
  std::span<const SearchResult> rest = results;
  std::vector<std::vector<Translation>> translations;
  for (const size_t count : passages) {
    std::vector<Translation>& own = translations.emplace_back();
    for (int sample = 0; sample < (count == 0 ? 1 : samples()); ++sample) {
      std::ranges::move(Join(rest.first(count)), std::back_inserter(own));
      rest = rest.subspan(count);
    }
    std::ranges::stable_sort(own, std::greater(), &Translation::score);
  }
  return translations;
}

}  // namespace deeppipe
