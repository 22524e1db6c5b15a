// Translates sentences. It splits those that are too long, and gives each search the room it needs.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/vocabulary.h"
#include "infer/decoder.h"

namespace deeppipe {

struct TranslatorOptions {
  const Vocabulary& vocabulary;
  int32_t eos = 0;
  int longest_learnt = 0;  // The most tokens on a side that the model can have seen in training.
  SearchOptions search;    // When it samples, `keep` is the number of samples.
  std::optional<int> max_tokens;  // With the end of sentence.
};

struct Source {
  std::string text;  // Clean. It is read only if the pieces are too many.
  std::vector<int32_t> pieces;
  std::optional<int32_t> tag;
  uint64_t key = 0;  // Of the random numbers, in sampling.
};

struct Translation {
  std::string text;
  double score = 0;  // Of a source that was split, it is the mean over the passages.
  bool cut = false;
};

// The constructor and Translate are collectives.
class Translator {
 public:
  Translator(const DecoderRoom& room, TranslatorOptions options);

  // For each source, its translations in falling order of score. An empty one has one, which is
  // empty.
  std::vector<std::vector<Translation>> Translate(std::span<const Source> sources);

 private:
  BatchOptions OptionsOfBatches() const;
  int Limited(int tokens) const;
  int samples() const { return options_.search.sampling ? options_.search.keep : 1; }
  void AddPrompts(const Source& source, std::vector<Prompt>& prompts) const;
  std::vector<SearchResult> Complete(std::vector<Prompt>& prompts);
  std::vector<Translation> Join(std::span<const SearchResult> passages) const;

  TranslatorOptions options_;
  int capacity_;
  Decoder decoder_;
};

}  // namespace deeppipe
