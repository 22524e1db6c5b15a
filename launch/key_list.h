// Lists the config's keys for `train --help`, with their defaults and the schema's comments on
// them.
#pragma once

#include <string>

namespace deeppipe {

std::string KeyList();

}  // namespace deeppipe
