// A non-blocking NCCL communicator over all ranks.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "parallel/comm/transport.h"

namespace deeppipe {

// How long a call that should return at once may take, when the job is failing.
inline constexpr double kGraceSeconds = 3;

// One thread at a time may use it. Its calls throw when NCCL reports an error.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Asks NCCL to queue the group on `stream`. It is there once Ready holds.
  virtual void Post(std::span<const Transfer> group, cudaStream_t stream) = 0;
  // Whether the last call has taken effect. It also reports errors of transfers under way.
  virtual bool Ready() = 0;
  // As Transport has it.
  virtual std::string ReplicaWarning() const = 0;
  // Ends NCCL's kernels, so that the streams behind them move again. Nothing may follow it. If that
  // itself hangs, as it can beside a frozen rank, the process ends with `cause` as its message.
  virtual void Abort(const std::string& cause) = 0;
};

// All ranks call it together, each with its own GPU current.
std::unique_ptr<Communicator> MakeCommunicator(World& world, const std::string& bus_id);

}  // namespace deeppipe
