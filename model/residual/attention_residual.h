// Block attention residuals, from arXiv:2603.15031. A sublayer's input is a learnt mix of the
// embedding, the sums of the earlier blocks of sublayers, and its own block's sum so far.
#pragma once

#include "model/spec/scheme.h"

namespace deeppipe {

ResidualScheme AttentionResidualScheme(const SchemeSettings& settings);

}  // namespace deeppipe
