#include "store/stored_run.h"

#include "runtime/error.h"
#include "store/checkpoint.h"

namespace deeppipe {
namespace fs = std::filesystem;

void RefuseDamagedRun(const fs::path& run, const std::string& fault) {
  throw UserError(
      "every checkpoint of {} is damaged ({}); restore one from a copy, or start a new "
      "run in another folder",
      run.string(), fault);
}

StoredRun OpenStoredRun(const fs::path& run) {
  std::string fault;
  for (const fs::path& checkpoint : ListCheckpoints(run)) {
    try {
      return {checkpoint, ReadManifest(checkpoint)};
    } catch (const DamagedCheckpoint& damage) {
      fault = damage.what();
    }
  }
  if (!fault.empty()) RefuseDamagedRun(run, fault);
  throw UserError("{} holds no checkpoint; name the --out folder of `deeppipe train`",
                  run.string());
}

}  // namespace deeppipe
