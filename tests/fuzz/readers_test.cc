// Keeps the fuzzers' seeds valid.
#include "tests/fuzz/readers.h"

#include <gmock/gmock.h>

#include "runtime/error.h"
#include "runtime/io/files.h"
#include "tests/support/temp_folder.h"

namespace deeppipe {
namespace {

TEST(FuzzedReaders, AcceptTheirSeeds) {
  for (const FuzzedReader& reader : FuzzedReaders()) {
    const TempFolder folder;
    for (const std::string& seed : reader.seeds(folder.path())) {
      EXPECT_NO_THROW(reader.read(seed, folder.path())) << reader.name << ": " << seed;
    }
  }
}

}  // namespace
}  // namespace deeppipe
