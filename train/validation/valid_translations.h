// Translates the validation text, and scores it against its references.
#pragma once

#include <vector>

#include "data/corpus.h"
#include "infer/decoder.h"
#include "train/report/metrics.h"

namespace deeppipe {

// Throws UserError if the config asks validation for a figure that it cannot give.
void CheckValidationKeys(const proto::Config& config, const Corpus& corpus);

// A collective, with a result for each direction. The translations are those that `translate` would
// give with this beam. It throws as the decoder does, and SharedError for a damaged corpus.
std::vector<TranslationQuality> TranslateValidationText(const DecoderRoom& room,
                                                        const Corpus& corpus, int beam);

}  // namespace deeppipe
