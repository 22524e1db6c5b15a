// Stands in for the communicator in a build that has CUDA but not NCCL's header.
#include "parallel/comm/nccl/communicator.h"

namespace deeppipe {

std::unique_ptr<Communicator> MakeCommunicator(World& /*world*/, const std::string& /*bus_id*/) {
  throw SharedError(
      "this build has no NCCL, so it runs on one GPU at most; install NCCL with its header, or set "
      "NCCL_HOME, and build again",
      /*bad_input=*/true);
}

}  // namespace deeppipe
