// The functions of NCCL that we call.
#pragma once

#include <nccl.h>

#include "runtime/cuda/library.h"
#include "runtime/error.h"

namespace deeppipe {

// Older versions ignore the limit on a transfer's multiprocessors. Throws UserError.
inline int CheckedVersion(decltype(&::ncclGetVersion) get_version) {
  constexpr int kOldest = NCCL_VERSION(2, 17, 0);
  int version = 0;
  get_version(&version);
  if (version >= kOldest) return version;
  // Before 2.9, the minor number had one digit.
  const int major_unit = version < 10000 ? 1000 : 10000;
  throw UserError(
      "libnccl.so.2 is NCCL {}.{}, and deeppipe needs 2.17 or later; put a newer one first in "
      "LD_LIBRARY_PATH",
      version / major_unit, version % major_unit / 100);
}

struct NcclApi {
  cuda::Library library{"libnccl.so.2"};
  DEEPPIPE_IMPORT(library, ncclGetVersion);
  // An old library is refused by its version, before it is missed for a function.
  int version = CheckedVersion(ncclGetVersion);
  DEEPPIPE_IMPORT(library, ncclCommAbort);
  DEEPPIPE_IMPORT(library, ncclCommDestroy);
  DEEPPIPE_IMPORT(library, ncclCommFinalize);
  DEEPPIPE_IMPORT(library, ncclCommGetAsyncError);
  DEEPPIPE_IMPORT(library, ncclCommInitRankConfig);
  DEEPPIPE_IMPORT(library, ncclGetErrorString);
  DEEPPIPE_IMPORT(library, ncclGetLastError);
  DEEPPIPE_IMPORT(library, ncclGetUniqueId);
  DEEPPIPE_IMPORT(library, ncclGroupEnd);
  DEEPPIPE_IMPORT(library, ncclGroupStart);
  DEEPPIPE_IMPORT(library, ncclRecv);
  DEEPPIPE_IMPORT(library, ncclSend);
};

}  // namespace deeppipe
