// The functions of NCCL that we call.
#pragma once

#include <nccl.h>

#include "runtime/cuda/library.h"

namespace deeppipe {

struct NcclApi {
  cuda::Library library{"libnccl.so.2"};
  DEEPPIPE_IMPORT(library, ncclCommAbort);
  DEEPPIPE_IMPORT(library, ncclCommDestroy);
  DEEPPIPE_IMPORT(library, ncclCommFinalize);
  DEEPPIPE_IMPORT(library, ncclCommGetAsyncError);
  DEEPPIPE_IMPORT(library, ncclCommInitRankConfig);
  DEEPPIPE_IMPORT(library, ncclGetErrorString);
  DEEPPIPE_IMPORT(library, ncclGetLastError);
  DEEPPIPE_IMPORT(library, ncclGetUniqueId);
  DEEPPIPE_IMPORT(library, ncclRecv);
  DEEPPIPE_IMPORT(library, ncclSend);
};

}  // namespace deeppipe
