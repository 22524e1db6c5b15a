// Hyper-connections, whose sublayers read from several streams and write to them through gates.
// Without a mix of the streams they are `ihc` (arXiv:2409.19606), and with one `mhc`
// (arXiv:2512.24880).
#pragma once

#include "model/spec/scheme.h"

namespace deeppipe {

template <bool kMixes>
ResidualScheme HyperConnectionScheme(const SchemeSettings& settings);

}  // namespace deeppipe
