// Learns a SentencePiece model from a bounded sample of a corpus.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace deeppipe {

class VocabularyTrainer {
 public:
  // Each of `languages` gets an equal share of the sample.
  VocabularyTrainer(int languages, int64_t sample_bytes);

  void Add(int language, std::string_view clean_text);
  // Text of documents, whose whitespace the model will then keep.
  void AddExactly(std::string_view text);

  // The bytes of a unigram model with bos 0, pad 1, eos 2, unk 3 and then the tags. It has at most
  // `vocab_size` pieces, and encodes all text that was added without unk. Throws UserError.
  std::string Train(int vocab_size, std::span<const std::string> tags) &&;

 private:
  struct Sentence {
    uint64_t key = 0;
    std::string text;
  };
  // The sentences with the lowest keys that fit in the share, as a heap.
  struct Sample {
    std::vector<Sentence> sentences;
    int64_t bytes = 0;
    int64_t seen = 0;
    uint64_t cutoff = UINT64_MAX;  // The lowest key that was turned away.
  };

  // Every character of the text but the space, the most frequent first.
  std::vector<int32_t> Alphabet() const;
  // Empties the samples. Characters outside `alphabet` become spaces.
  std::vector<std::string> TakeSentences(std::span<const int32_t> alphabet);

  // The control characters that get a piece each, with commas between them.
  std::string Controls() const;

  int64_t share_;
  bool keeps_whitespace_ = false;
  std::vector<Sample> samples_;
  std::vector<int64_t> character_counts_;
};

}  // namespace deeppipe
