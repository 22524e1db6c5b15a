// Runs the operation suite on the SIMT shim and the doubles, and tests the back end's refusals.
#include <gmock/gmock.h>

#include <set>
#include <vector>

#include "runtime/cuda/cuda.h"
#include "runtime/cuda/peaks.h"
#include "runtime/error.h"
#include "tests/cuda/trial.h"
#include "tests/runtime/operation_suite.h"

namespace deeppipe {

std::unique_ptr<Backend> MakeBackendUnderTest() {
  return MakeCudaBackend({.trial = TrialUnderTest()});
}

namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<uint8_t> Bytes(Backend& backend, const Buffer& buffer) {
  std::vector<uint8_t> bytes(buffer.size());
  backend.Download(bytes.data(), buffer.data(), buffer.size());
  backend.Synchronize();
  return bytes;
}

TEST(CudaBackendTest, RunningOutOfMemoryNamesTheTensorAndWhatWouldFit) {
  EXPECT_THAT([] { MakeBackendUnderTest()->Allocate(int64_t{5} << 30, "the weights"); },
              ThrowsMessage<UserError>(AllOf(HasSubstr("the weights, which needs 5.00 GiB"),
                                             HasSubstr("2.00 GiB would fit"))));
}

TEST(CudaBackendTest, ARowWiderThanABlockIsRefused) {
  EXPECT_THAT([] { MakeBackendUnderTest()->Prepare({.hidden = 8200}); },
              ThrowsMessage<UserError>(AllOf(HasSubstr("model.hidden"), HasSubstr("8192"))));
}

TEST(CudaBackendTest, AGraphIsRecordedOnceForEachKeyUnlessGraphsAreOff) {
  for (const bool graphs : {true, false}) {
    const auto backend = MakeCudaBackend({.graphs = graphs});
    int calls = 0;
    for (const int kind : {0, 1, 0, 1, 0}) backend->Replay({.kind = kind}, [&] { ++calls; });
    EXPECT_EQ(calls, graphs ? 2 : 5);
  }
}

TEST(CudaBackendTest, AnErrorWhileRecordingLeavesTheStreamUsable) {
  const auto backend = MakeBackendUnderTest();
  const Buffer device = backend->Allocate(1, "a byte");
  EXPECT_THROW(backend->Replay({}, [] { throw UserError("no"); }), UserError);
  backend->Replay({}, [&] { backend->Fill(device.data(), 7, 1); });
  EXPECT_THAT(Bytes(*backend, device), ElementsAre(7));
}

TEST(CudaBackendTest, ARehearsalRecordsGraphsAndRunsNothing) {
  const auto backend = MakeBackendUnderTest();
  const Buffer device = backend->Allocate(2, "two bytes");
  int calls = 0;
  const auto step = [&] {
    backend->Fill(device.data(), 5, 1);
    backend->Replay({}, [&] { backend->Fill(device.data() + 1, ++calls, 1); });
  };
  backend->Rehearse(step);
  EXPECT_THAT(Bytes(*backend, device), ElementsAre(0, 0));
  step();
  EXPECT_THAT(Bytes(*backend, device), ElementsAre(5, 1));
}

TEST(CudaBackendTest, WorkRunsWithoutAGraphWhenTheGpuHasNoRoomForOne) {
  for (const int64_t room : {int64_t{1} << 10, int64_t{1} << 20}) {
    const auto backend = MakeBackendUnderTest();
    const Buffer device = backend->Allocate(1, "a byte");
    const Buffer rest = backend->Allocate(backend->FreeBytes() + (1 << 30) - room, "the rest");
    int calls = 0;
    for (int i = 0; i < 2; ++i)
      backend->Replay({}, [&] { backend->Fill(device.data(), ++calls, 1); });
    EXPECT_THAT(Bytes(*backend, device), ElementsAre(3));  // The first call only recorded.
  }
}

TEST(CudaBackendTest, ABranchOfAGraphMayRunBeforeOrAfterWhatFollowsIt) {
  const auto backend = MakeBackendUnderTest();
  backend->Prepare({.rows = 1, .hidden = 8});
  const Buffer device = backend->Allocate(2, "two bytes");
  std::set<std::vector<uint8_t>> outcomes;
  for (int i = 0; i < 3; ++i) {
    backend->Replay({}, [&] {
      backend->Beside([&] { backend->Fill(device.data(), 1, 2); });
      backend->Fill(device.data(), 2, 1);
      backend->Rejoin();
      backend->Fill(device.data() + 1, 3, 1);
    });
    outcomes.insert(Bytes(*backend, device));
  }
  EXPECT_THAT(outcomes, ElementsAre(ElementsAre(1, 3), ElementsAre(2, 3)));
}

TEST(CudaBackendTest, ANominalPeakGoesByWholeWordsOfTheName) {
  const auto teraflops = [](const char* name) {
    return cuda::NominalFlops(name, DType::kBf16) / 1e12;
  };
  EXPECT_EQ(teraflops("NVIDIA H100 80GB HBM3"), 989);
  EXPECT_EQ(teraflops("NVIDIA H100 PCIe"), 756);
  EXPECT_EQ(teraflops("NVIDIA A100-SXM4-40GB"), 312);
  EXPECT_EQ(teraflops("NVIDIA A10"), 125);
  EXPECT_EQ(teraflops("NVIDIA RTX A1000"), 0);
  EXPECT_EQ(teraflops("NVIDIA A100-SXM4-40GB MIG 1g.5gb"), 0);
}

TEST(DoublesDeathTest, TheHostCannotReadDeviceMemory) {
  const auto backend = MakeBackendUnderTest();
  const Buffer device = backend->Allocate(4, "a word");
  EXPECT_DEATH(*device.As<volatile int>(), "SEGV");
}

TEST(DoublesDeathTest, AKernelCannotOverrunItsBuffer) {
  const auto backend = MakeBackendUnderTest();
  const Buffer sum = backend->Allocate(12, "three floats");
  EXPECT_DEATH((backend->Add(sum.As<float>(), sum.As<float>(), 4), backend->Synchronize()),
               "AddressSanitizer");
}

}  // namespace
}  // namespace deeppipe
