// What a forward pass needs to extend sentences a token at a time.
#pragma once

#include <cstdint>
#include <span>

#include "model/spec/spec.h"
#include "runtime/operations.h"

namespace deeppipe {

// Hardly any translation is longer than this.
constexpr int UsualTranslationTokens(int source_tokens) { return 2 * source_tokens + 10; }

// A decoder layer's keys and values, side by side, as operands.
struct LayerCache {
  Tensor history;  // Self-attention's, for every hypothesis' tokens so far.
  Tensor source;   // Cross-attention's, for the encoder's rows.
};

struct RowMoves {
  const RowMove* moves = nullptr;
  int count = 0;
};

// Where one slice's likeliest tokens go, as TopTokensArgs has them. Tokens count from its first.
struct SliceChoices {
  Tensor tokens;
  Tensor log_probs;
  Tensor log_sum;
  Tensor host_logits;  // If this is given, it receives all the logits instead, with padding.
};

// Each of the batch's sentences is one hypothesis, and its decoder rows are the tokens that the
// cache lacks. The encoder has a sentence for each search, and rows only in a search's first pass.
// Afterwards its sentences say where the sources lie in the cache.
struct Decoding {
  // A search's hypotheses share a source, so cross-attention takes them as one sequence.
  struct Searches {
    BatchHeader* header = nullptr;  // It counts them.
    RowSpan* rows = nullptr;        // In the decoder.
    int32_t* windows = nullptr;
  };

  std::span<const LayerCache> caches;  // By decoder layer.
  Searches searches;
  const RowSpan* histories = nullptr;     // Of each hypothesis, with its new tokens.
  RowMoves inherited;                     // Within a history cache: from parents to their children.
  RowMoves appended;                      // From the batch's rows to a history cache.
  RowMoves sources;                       // From the encoder's rows to a source cache.
  bool long_prompts = false;              // Whether some hypothesis has hundreds of new tokens.
  int32_t eos = 0;                        // It is always among its slice's choices.
  std::span<const SliceChoices> choices;  // By slice of the vocabulary.
};

}  // namespace deeppipe
