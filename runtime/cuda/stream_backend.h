// The part of the CUDA back end's interface that the NCCL transport needs, to order its transfers
// with the compute.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "runtime/backend.h"

namespace deeppipe::cuda {

// A transfer's kernel holds up to this many multiprocessors while it waits for its peer. A product
// chosen for the whole GPU would then need a second wave of blocks, so cuBLASLt is asked to plan
// without them, which it takes as a hint. That holds on a single rank too, because the choice of
// algorithm must not depend on the layout.
inline constexpr int kTransferMultiprocessors = 4;

class StreamBackend : public Backend {
 public:
  virtual int ordinal() const = 0;
  virtual const std::string& bus_id() const = 0;
  // The queue of all its work.
  virtual cudaStream_t stream() const = 0;
  // Queues this one operation on another stream.
  virtual void AddInOrderOn(cudaStream_t stream, const AddInOrderArgs& args) = 0;
};

}  // namespace deeppipe::cuda
