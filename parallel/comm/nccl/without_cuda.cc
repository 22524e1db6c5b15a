// Stands in for the NCCL transport in a build without nvcc.
#include "parallel/comm/transport.h"
#include "runtime/cuda/cuda.h"
#include "runtime/error.h"

namespace deeppipe {

std::unique_ptr<Transport> MakeNcclTransport(World& /*world*/, Backend& /*cuda_backend*/) {
  throw UserError("{}", FindCudaDevices().why_none);
}

}  // namespace deeppipe
