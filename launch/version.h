// Names this build and its libraries.
#pragma once

#include <string>

namespace deeppipe {

// The MPI library that this process loaded: "Open MPI v4.1.4".
std::string MpiVersion();

// What `deeppipe --version` prints.
std::string VersionText();

// Of the CUDA back end's sources, as cmake/kernels_hash.cmake takes it.
std::string KernelsHash();

}  // namespace deeppipe
