// Describes a SentencePiece model, and our cleaning of text, for Hugging Face's tokenizers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"
#include "proto/sentencepiece.pb.h"

namespace deeppipe::transformers {

class Tokenizer {
 public:
  // Throws UserError if the model has no vocabulary, or one that tokenizers cannot follow.
  explicit Tokenizer(const proto::Manifest& manifest);

  // A piece that no text gives: 1 if it can be, and otherwise the end of sentence.
  int32_t pad_id() const;
  const std::string& Text(int32_t id) const { return model_.pieces(id).piece(); }

  std::string TokenizerJson() const;
  std::string ConfigJson(int most_tokens) const;

 private:
  const proto::Manifest& manifest_;
  proto::SentencePieceModel model_;  // With a piece for each of the model's ids.
};

}  // namespace deeppipe::transformers
