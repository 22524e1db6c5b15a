// Keeps a trained model's tags and special ids when it meets a new corpus with the same pieces.
#pragma once

#include <vector>

#include "proto/corpus.pb.h"

namespace deeppipe {

// What a model reads before a document's first token.
inline int32_t OpenerOf(const proto::CorpusInfo& info) {
  return info.has_bos_id() ? info.bos_id() : info.eos_id();
}

// The tokens that end a generated text.
std::vector<int32_t> EndsOf(const proto::CorpusInfo& info);

// Describes a corpus of documents as the model must read it. The model keeps its start of text and
// all its ends, and gains the corpus's end of sentence.
proto::CorpusInfo DocumentsInModelsIds(const proto::CorpusInfo& corpus,
                                       const proto::CorpusInfo& model);

// Describes `corpus` as the model must read it. The model keeps every language that it has, and a
// new one gets a tag, after the model's last id unless one of the `pieces` is that tag.
proto::CorpusInfo InModelsIds(const proto::CorpusInfo& corpus, const proto::CorpusInfo& model,
                              int pieces);

}  // namespace deeppipe
