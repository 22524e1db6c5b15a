// Keeps a trained model's tags and special ids when it meets a new corpus with the same pieces.
#pragma once

#include "proto/corpus.pb.h"

namespace deeppipe {

// Describes `corpus` as the model must read it. The model keeps every language that it has, and a
// new one gets a tag, after the model's last id unless one of the `pieces` is that tag.
proto::CorpusInfo InModelsIds(const proto::CorpusInfo& corpus, const proto::CorpusInfo& model,
                              int pieces);

}  // namespace deeppipe
