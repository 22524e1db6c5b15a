// Hands libFuzzer's inputs to the reader that FUZZ_READER names. run.sh builds and starts this.
#include <glog/logging.h>

#include <algorithm>
#include <cstdlib>

#include "runtime/error.h"
#include "runtime/io/files.h"
#include "tests/fuzz/readers.h"
#include "tests/support/temp_folder.h"

namespace {

deeppipe::FuzzedReader reader;
const deeppipe::TempFolder kFolder;

}  // namespace

// Also writes the reader's seeds to the folder of inputs that FUZZ_INPUTS names.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const std::string name = CHECK_NOTNULL(std::getenv("FUZZ_READER"));
  const std::filesystem::path inputs = CHECK_NOTNULL(std::getenv("FUZZ_INPUTS"));
  const auto readers = deeppipe::FuzzedReaders();
  const auto found = std::ranges::find(readers, name, &deeppipe::FuzzedReader::name);
  CHECK(found != readers.end()) << "there is no reader " << name;
  reader = *found;
  int number = 0;
  for (const std::string& seed : reader.seeds(kFolder.path())) {
    deeppipe::WriteFile(inputs / fmt::format("seed-{}", number++), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    reader.read({data, size}, kFolder.path());
  } catch (const deeppipe::UserError& refusal) {
    CHECK_NE(*refusal.what(), '\0');
  }
  return 0;
}
