// Runs the operation suite on a real GPU, if there is one, and opens the real libraries.
#include <gmock/gmock.h>

#include <cstdlib>

#include "parallel/comm/nccl/nccl_api.h"
#include "runtime/cuda/cublaslt_api.h"
#include "runtime/cuda/cuda.h"
#include "runtime/error.h"
#include "tests/cuda/trial.h"
#include "tests/runtime/operation_suite.h"

namespace deeppipe {

std::unique_ptr<Backend> MakeBackendUnderTest() {
  // A GPU that is asked for by its ordinal must be there.
  const char* ordinal = std::getenv("TEST_GPU");
  if (ordinal == nullptr && FindCudaDevices().bus_ids.empty()) return nullptr;
  return MakeCudaBackend(
      {.ordinal = ordinal == nullptr ? 0 : std::atoi(ordinal), .trial = TrialUnderTest()});
}

namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

template <typename Api>
void ExpectAllFunctions() {
  try {
    const Api api;
  } catch (const UserError& error) {
    ASSERT_THAT(error.what(), HasSubstr("cannot load"));
    GTEST_SKIP() << error.what();
  }
}

TEST(LibraryTest, CublasLtHasEveryFunctionThatWeCall) { ExpectAllFunctions<cuda::CublasLtApi>(); }

TEST(LibraryTest, NcclHasEveryFunctionThatWeCall) { ExpectAllFunctions<NcclApi>(); }

TEST(LibraryTest, AMissingLibraryOrFunctionIsNamedWithTheFix) {
  EXPECT_THAT([] { cuda::Library("libabsent.so.1"); },
              ThrowsMessage<UserError>(
                  testing::AllOf(HasSubstr("libabsent.so.1"), HasSubstr("LD_LIBRARY_PATH"))));
  EXPECT_THAT([] { cuda::Library("libm.so.6").Find("ncclSend"); },
              ThrowsMessage<UserError>(HasSubstr("libm.so.6 lacks ncclSend")));
}

TEST(DevicesTest, ThereIsAGpuOrAReasonWhyNot) {
  const CudaDevices devices = FindCudaDevices();
  EXPECT_NE(devices.bus_ids.empty(), devices.why_none.empty());
}

}  // namespace
}  // namespace deeppipe
