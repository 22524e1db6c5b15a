// What the CPU back end promises beyond the operation suite.

#include "runtime/cpu/cpu.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <new>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/cpu/crew.h"
#include "runtime/cpu/gemm/onednn.h"
#include "runtime/cpu/lookahead.h"
#include "runtime/cpu/memory.h"
#include "runtime/error.h"
#include "runtime/timed_backend.h"
#include "tests/runtime/operation_suite.h"
#include "tests/runtime/suite/device.h"
#include "tests/runtime/suite/fixture.h"
#include "tests/support/skipped.h"
#include "tests/support/temp_folder.h"

namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  if (void* block = std::malloc(bytes)) return block;
  throw std::bad_alloc();
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }

namespace deeppipe {
namespace {

using suite::Device;

constexpr DType kF32 = DType::kF32;
constexpr int64_t kMiB = 1 << 20;

GemmProvider ProviderUnderTest() {
  const char* name = std::getenv("TEST_GEMM");  // NOLINT(concurrency-mt-unsafe)
  if (name == nullptr) return GemmProvider::kByShape;
  return std::string_view(name) == "own" ? GemmProvider::kOwnKernel : GemmProvider::kOneDnn;
}

// It asks the processor itself, and not the libraries through which the back end chooses.
bool ProcessorHas(std::string_view isa) {
#if defined(__x86_64__)
  if (isa == "AVX2") return __builtin_cpu_supports("avx2");
  if (isa == "AVX-512") return __builtin_cpu_supports("avx512bw");
  if (isa == "AVX-512 with bf16") {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi2");
  }
#endif
  return isa == "baseline";
}

// With TEST_ISA, the program tests those instructions or nothing.
class InstructionSet : public testing::Environment {
  void SetUp() override {
    const char* name = std::getenv("TEST_ISA");  // NOLINT(concurrency-mt-unsafe)
    if (name == nullptr) return;
    const std::string_view isa = name;
    if (!ProcessorHas(isa)) std::exit(kExitSkipped);  // NOLINT(concurrency-mt-unsafe)
    ASSERT_EQ(MakeCpuBackend(1)->Describe(), fmt::format("cpu ({}, 1 thread)", isa));
    const int64_t widest = isa == "AVX2"       ? HWY_AVX2
                           : isa == "AVX-512"  ? HWY_AVX3
                           : isa == "baseline" ? 0
                                               : HWY_AVX3_DL;
    // Highway takes the lowest bit, which is the best target.
    const int64_t usable = hwy::SupportedTargets() & (HWY_AVX3_DL | HWY_AVX3 | HWY_AVX2);
    ASSERT_EQ(usable & -usable, widest);
  }
};
const testing::Environment* const kInstructionSet =
    testing::AddGlobalTestEnvironment(new InstructionSet);

// Every operation, each feeding the next, on enough rows that threads share all of them.
class Workload {
 public:
  static constexpr int kRows = 2048;
  static constexpr int kHidden = 40;
  static constexpr int kWide = 136;

  Workload(int threads, DType type, GemmProvider gemm)
      : Workload(MakeCpuBackend(threads, gemm), type) {}
  Workload(std::unique_ptr<Backend> backend, DType type)
      : device_(std::move(backend), {type, kRows, kHidden, kWide, 2, kWide}), type_(type) {
    std::vector<int32_t> tokens(kRows);
    std::vector<RowSpan> spans;
    for (int row = 0; row < kRows; ++row) tokens[row] = row * row % kWide;
    for (int row = 0, length = 1; row + length <= kRows; row += length++) {
      spans.push_back({row, length});
    }
    BatchHeader header = suite::kHeader;
    header.sequences = static_cast<int>(spans.size());
    batch_ = device_.Put(std::vector{header});
    tokens_ = device_.Put(tokens);
    spans_ = device_.Put(spans);
  }

  void Run() {
    const Dropout dropout = Dropout::WithRate(0.1, batch_, 1);
    const AttentionArgs attention = {.batch = batch_,
                                     .queries = spans_,
                                     .keys = spans_,
                                     .heads = 2,
                                     .causal = true,
                                     .dropout = dropout,
                                     .q = Part(wide_, 0),
                                     .k = Part(wide_, 1),
                                     .v = Part(wide_, 2),
                                     .out = branch_,
                                     .log_sum = log_sum_};
    device_->Embed({tokens_, tokens_, table_, table_, 2, dropout, stream_});
    device_->Convert(x_, stream_);
    device_->Linear({x_, weight_, bias_, Activation::kRelu, wide_});
    device_->Attention(attention);
    device_->AddNorm({.residual = stream_,
                      .alpha = 2,
                      .branch = branch_,
                      .dropout = dropout,
                      .gain = gain_,
                      .bias = gain_,
                      .out = stream_,
                      .operand = x_,
                      .normalized = normalized_,
                      .inverse_deviation = inverse_});
    device_->Linear({.x = x_, .weight = weight_, .y = logits_});
    device_->Exponentiate({tokens_, 0, logits_, logit_sums_, d_wide_, shifts_});
    device_->CrossEntropy({batch_, tokens_, 0.1F, kWide, logit_sums_, losses_, d_wide_, shifts_});
    device_->LinearBackwardWeight({x_, d_wide_, d_table_});
    device_->LinearBackwardInput(
        {.dy = d_wide_, .weight = weight_, .dx = stream_, .accumulate = true});
    device_->AddNormBackward({.d_out = stream_,
                              .alpha = 2,
                              .dropout = dropout,
                              .gain = gain_,
                              .normalized = normalized_,
                              .inverse_deviation = inverse_,
                              .d_residual = stream_,
                              .d_branch = x_,
                              .d_gain = d_gain_,
                              .d_bias = d_shift_,
                              .d_branch_bias = Part(d_bias_, 0)});
    device_->AttentionBackward({attention, x_, Part(d_wide_, 0), Part(d_wide_, 1), Part(d_wide_, 2),
                                Part(d_bias_, 0), Part(d_bias_, 1), Part(d_bias_, 2)});
    device_->EmbedBackward({tokens_, nullptr, 2, dropout, stream_, d_table_});
    auto* flat = logits_.Row<float>();
    device_->Add(flat, stream_.Row<float>(), stream_.size());
    device_->SumSquares({segments_, 3, flat, sums_});
    device_->AdamW({segments_, 3, scalars_, 0.9F, 0.98F, 1e-8F, 0.1F, flat, stream_.Row<float>(),
                    moments_.Row<float>(0), moments_.Row<float>(1)});
  }

  std::vector<std::byte> Results() { return device_.Snapshot(); }

 private:
  static Tensor Part(const Tensor& wide, int index) { return wide.Cols(index * kHidden, kHidden); }

  Device device_;
  DType type_;
  const BatchHeader* batch_ = nullptr;
  const int32_t* tokens_ = nullptr;
  const RowSpan* spans_ = nullptr;
  Tensor table_ = device_.Random(kF32, kWide, kHidden);
  Tensor d_table_ = device_.Random(kF32, kWide, kHidden);
  Tensor weight_ = device_.Random(type_, kWide, kHidden, 0.1);
  Tensor bias_ = device_.Random(type_, 1, kWide);
  Tensor d_bias_ = device_.Random(kF32, 1, kWide);
  Tensor gain_ = device_.Random(kF32, 1, kHidden);
  Tensor d_gain_ = device_.Random(kF32, 1, kHidden);
  Tensor d_shift_ = device_.Random(kF32, 1, kHidden);
  Tensor stream_ = device_.Blank(kF32, kRows, kHidden);
  Tensor x_ = device_.Blank(type_, kRows, kHidden);
  Tensor branch_ = device_.Blank(type_, kRows, kHidden);
  Tensor normalized_ = device_.Blank(type_, kRows, kHidden);
  Tensor wide_ = device_.Blank(type_, kRows, kWide);
  Tensor d_wide_ = device_.Blank(type_, kRows, kWide);
  Tensor logits_ = device_.Blank(kF32, kRows, kWide);
  Tensor log_sum_ = device_.Blank(kF32, kRows, 2);
  Tensor logit_sums_ = device_.Blank(kF32, kRows, kLogitSumsWidth);
  Tensor shifts_ = device_.Blank(kF32, kRows, 1);
  Tensor losses_ = device_.Blank(kF32, kRows, 2);
  Tensor inverse_ = device_.Blank(kF32, kRows, 1);
  Tensor moments_ = Tensor::Dense(device_.Put(std::vector<float>(60000)), kF32, 2, 30000);
  const Segment* segments_ = device_.Put<Segment>({{0, 9999, 1}, {10048, 7, 1}, {10112, 9000, 1}});
  const AdamScalars* scalars_ = device_.Put<AdamScalars>({{0.1F, 1, 10, 50, 0}});
  double* sums_ = device_.Put(std::vector<double>(3));
};

TEST(CpuThreadsTest, OneTwoAndThreeThreadsGiveEqualBits) {
  for (const DType type : {kF32, DType::kBf16}) {
    Workload alone(1, type, ProviderUnderTest());
    alone.Run();
    for (const int threads : {2, 3}) {
      Workload shared(threads, type, ProviderUnderTest());
      shared.Run();
      EXPECT_TRUE(shared.Results() == alone.Results()) << threads << " threads";
    }
  }
}

// One head of keys serves all queries, so the threads can share only its blocks.
std::vector<std::byte> LongAttentionOn(int threads, DType type, bool causal) {
  constexpr int kRows = 1100;
  constexpr int kWidth = 24;
  Device device(MakeCpuBackend(threads), {type, kRows, 2 * kWidth, 4 * kWidth, 2, 1});
  BatchHeader header = suite::kHeader;
  header.sequences = 3;
  const RowSpan* spans = device.Put(suite::Pack({130, 20, 901}));
  const auto random = [&](int heads) { return device.Random(type, kRows, heads * kWidth); };
  const AttentionArgs forward = {.batch = device.Put(std::vector{header}),
                                 .queries = spans,
                                 .keys = spans,
                                 .heads = 2,
                                 .causal = causal,
                                 .q = random(2),
                                 .k = random(1),
                                 .v = random(1),
                                 .out = random(2),
                                 .log_sum = device.Blank(kF32, kRows, 2)};
  const AttentionBackwardArgs backward = {forward, random(2), random(2), random(1), random(1)};
  const int64_t before = allocations;
  device->Attention(forward);
  device->AttentionBackward(backward);
  EXPECT_EQ(allocations, before);
  return device.Snapshot();
}

TEST(CpuThreadsTest, ThreadsThatShareALongHeadGiveTheBitsOfOne) {
  for (const auto& [type, causal] : {std::pair(kF32, true), {kF32, false}, {DType::kBf16, true}}) {
    const std::vector<std::byte> alone = LongAttentionOn(1, type, causal);
    for (const int threads : {2, 3, 7}) {
      EXPECT_TRUE(LongAttentionOn(threads, type, causal) == alone) << threads << " threads";
    }
  }
}

TEST(CpuCrewTest, AnIdleThreadTakesAPieceOfAnotherThreadsItem) {
  cpu::ThreadPool pool(2);
  cpu::Crew crew(pool);
  std::array<std::atomic<int>, 2> runners = {-1, -1};
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  crew.Run(1, [&](const cpu::Share& own) {
    crew.Divide(own, 2, [&](const cpu::Share& piece) {
      runners.at(piece.first) = piece.thread;
      cpu::WaitUntil(
          [&] { return runners[1] >= 0 || std::chrono::steady_clock::now() > deadline; });
    });
  });
  EXPECT_EQ(runners[0] + runners[1], 1);
}

TEST(CpuThreadsTest, EveryThreadFlushesDenormalsAndTheCallerIsLeftAsItWas) {
  constexpr int kCount = 1 << 20;
  constexpr float kDenormal = 1e-40F;
  Device device(MakeCpuBackend(3), {});
  float* sum = device.Put(std::vector<float>(kCount));
  device->Add(sum, device.Put(std::vector<float>(kCount, kDenormal)), kCount);
  EXPECT_TRUE(device.Get(sum, kCount) == std::vector<float>(kCount));
  const volatile float tiny = kDenormal;
  EXPECT_GT(tiny + tiny, 0);
}

// oneDNN allocates inside each call, so this holds for our own kernels.
TEST(CpuTest, OperationsAllocateNothing) {
  for (const DType type : {kF32, DType::kBf16}) {
    Workload workload(2, type, GemmProvider::kOwnKernel);
    const int64_t before = allocations;
    workload.Run();
    EXPECT_EQ(allocations, before);
  }
}

TEST(CpuTest, OneDnnTakesEachPrecisionThatTheProcessorHas) {
  Device device(MakeCpuBackend(1), {});
  const Buffer scratch = device->Allocate(cpu::OneDnn::kScratchBytes, "scratch");
  cpu::OneDnn onednn;
  for (const DType type : {kF32, DType::kBf16}) {
    if (type == DType::kBf16 && !device->HasNativeBf16()) continue;
    const Tensor square = device.Random(type, 64, 64);
    for (const int transposed : {0, 1, 2}) {
      const cpu::Product product = {.a = {square, transposed == 1},
                                    .b = {square, transposed == 2},
                                    .c = device.Random(kF32, 64, 64),
                                    .accumulate = transposed != 2};
      EXPECT_TRUE(onednn.Multiply(product, scratch.data()));
    }
  }
}

TEST(CpuTest, RowsToComputeCoverTheUsedRowsWithinTheCapacity) {
  const std::unique_ptr<Backend> backend = MakeCpuBackend(1);
  EXPECT_EQ(backend->RowsToCompute(0, 0), 0);
  for (int used = 1; used <= 21; ++used) {
    EXPECT_GE(backend->RowsToCompute(used, 21), used);
    EXPECT_LE(backend->RowsToCompute(used, 21), 21);
  }
}

TEST(CpuTest, TheLookaheadWalksEachRangeInOrderAndThenRests) {
  const std::array<std::byte, 1000> memory = {};
  const auto start = reinterpret_cast<uintptr_t>(memory.data());
  const MemoryRange all = memory;
  cpu::Lookahead lookahead;
  lookahead.Set(std::array{all});
  lookahead.Set(std::array{all.subspan(700), MemoryRange(), all.first(100)});
  for (const uintptr_t offset : {700, 956, 0}) {
    const cpu::Walk walk = lookahead.Take(4, 64);
    EXPECT_EQ(walk.address, start + offset);
    EXPECT_EQ(walk.step, 64U);
  }
  EXPECT_EQ(lookahead.Take(4, 64).step, 0U);
}

TEST(TimedBackendTest, CountsEachOperationAndChangesNoResult) {
  auto backend = std::make_unique<TimedBackend>(MakeCpuBackend(1));
  TimedBackend& timer = *backend;
  Workload timed(std::move(backend), kF32);
  Workload plain(MakeCpuBackend(1), kF32);
  timed.Run();
  timer.Reset();
  timed.Run();
  const std::string report = timer.Report();
  plain.Run();
  plain.Run();
  EXPECT_TRUE(timed.Results() == plain.Results());
  for (const auto& [name, calls] : {std::pair("Linear", 2), {"Attention", 1}, {"AdamW", 1}}) {
    EXPECT_NE(report.find(fmt::format("\n{:<22}{:>10} ", name, calls)), std::string::npos)
        << report;
  }
}

TEST(CpuMemoryTest, AnImpossibleAllocationIsRefusedByName) {
  try {
    MakeCpuBackend(1)->Allocate(int64_t{1} << 60, "the weights");
    FAIL();
  } catch (const UserError& error) {
    EXPECT_NE(std::string_view(error.what()).find("the weights"), std::string_view::npos);
  }
}

TEST(CpuMemoryTest, TheTightestLimitDecidesWhatIsAvailable) {
  const TempFolder root;
  const auto write = [&](const char* name, const char* text) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  };
  write("proc/meminfo", "MemTotal: 900000 kB\nMemAvailable: 102400 kB\n");
  EXPECT_EQ(cpu::AvailableMemory(root.path()), 100 * kMiB);

  write("proc/self/cgroup", "4:memory:/old\n0::/job/task\n");
  write("sys/fs/cgroup/job/task/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "8388608\n");
  write("sys/fs/cgroup/job/memory.current", "3145728\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 2097152\ninactive_file 1048576\n");
  EXPECT_EQ(cpu::AvailableMemory(root.path()), 6 * kMiB);

  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "2097152\n");
  EXPECT_EQ(cpu::AvailableMemory(root.path()), 2 * kMiB);
}

}  // namespace

namespace suite {

// Past the depth whose bf16 sums stay in registers, and past one block of columns at that depth.
TEST_P(OperationTest, CpuProductsCrossTheirBlocks) {
  for (const auto [rows, in, out] : {LinearShape{3, 2051, 70}, {2, 2048, 130}, {515, 270, 2}}) {
    const Tensor x = Operand(rows, in);
    Check(LinearArgs{x, Operand(out, in), Operand(1, out), Activation::kRelu,
                     BlankOperand(rows, out)});
    Check(LinearBackwardInputArgs{
        x, Operand(in, out), Activation::kNone, {}, BlankOperand(rows, out)});
    Check(LinearBackwardWeightArgs{x, Operand(rows, out), Floats(out, in)});
  }
}

// Thin factors of whole panels are packed during the product, and an odd last row before it.
TEST_P(OperationTest, CpuProductsPackThinFactorsOnTheSide) {
  for (const auto [rows, in, out] :
       {LinearShape{33, 64, 192}, {6, 128, 96}, {1, 64, 64}, {7, 64, 33}, {531, 64, 32}}) {
    const Tensor dy = Operand(rows, out);
    Check(LinearBackwardInputArgs{
        dy, Operand(out, in), Activation::kNone, {}, BlankOperand(rows, in)});
    Check(LinearBackwardWeightArgs{Operand(rows, in), dy, Floats(out, in)});
  }
}

// A lone query has a kernel of its own.
TEST_P(OperationTest, CpuAttentionGivesAQueryTheSameBitsInAnyCompany) {
  for (const auto [heads, width, group] : {std::array{7, 32, 1}, {6, 16, 3}, {2, 5, 1}}) {
    AttentionArgs args = MakeAttention(
        {.heads = heads, .width = width, .queries = {3}, .keys = {37}, .group = group});
    const auto first_row = [&](const Tensor& tensor) {
      return device().Get(tensor.data, tensor.Rows(0, 1).bytes());
    };
    device()->Attention(args);
    const auto together = std::pair(first_row(args.out), first_row(args.log_sum));
    device()->Fill(args.out.data, 0, args.out.bytes());
    args.queries = device().Put<RowSpan>({{0, 1}});
    device()->Attention(args);
    EXPECT_TRUE(std::pair(first_row(args.out), first_row(args.log_sum)) == together) << heads;
  }
}

}  // namespace suite

std::unique_ptr<Backend> MakeBackendUnderTest() { return MakeCpuBackend(2, ProviderUnderTest()); }

}  // namespace deeppipe
