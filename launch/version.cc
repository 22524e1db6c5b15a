#include "launch/version.h"

#include <fmt/format.h>
#include <mpi.h>
#include <oneapi/dnnl/dnnl.h>

#include <array>

#include "build_commit.h"
#include "kernels_hash.h"

namespace deeppipe {

std::string MpiVersion() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text = {};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

std::string KernelsHash() { return DEEPPIPE_KERNELS_HASH; }

std::string VersionText() {
  const dnnl_version_t& dnnl = *dnnl_version();
  return fmt::format(
      "deeppipe {}\n"
      "build      commit {}, {}\n"
      "gpu        {}\n"
      "loaded     {}, oneDNN {}.{}.{}\n"
      "built with {}\n",
      DEEPPIPE_VERSION, DEEPPIPE_COMMIT, DEEPPIPE_COMPILER, DEEPPIPE_GPU, MpiVersion(), dnnl.major,
      dnnl.minor, dnnl.patch, DEEPPIPE_LIBRARIES);
}

}  // namespace deeppipe
