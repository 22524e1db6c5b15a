#include "runtime/cpu/cpu.h"

#include <fmt/format.h>
#include <glog/logging.h>
#include <hwy/targets.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <vector>

#include "runtime/arena.h"
#include "runtime/cpu/gemm/gemm.h"
#include "runtime/cpu/gemm/onednn.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/memory.h"
#include "runtime/cpu/thread_pool.h"

namespace deeppipe {
namespace cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Holds Highway to the instructions that oneDNN uses, so that one variable limits both.
Isa ChooseIsa() {
  Isa isa = DetectIsa();
  if (isa == Isa::kAvx512Bf16 && (hwy::SupportedTargets() & HWY_AVX3_DL) == 0) isa = Isa::kAvx512;
  // Processors with AMX multiply vectors of bf16 more slowly than the same values as floats.
  hwy::DisableTargets((isa != Isa::kAvx512Bf16 ? HWY_AVX3_DL : 0) |
                      (isa < Isa::kAvx512 ? HWY_AVX3 : 0) | (isa < Isa::kAvx2 ? HWY_AVX2 : 0));
  // Left to the first kernel call, Highway's choice would be made by several threads at once.
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  return isa;
}

struct Workspace {
  Workspace() = default;
  Workspace(Arena& arena, const Extents& extents, int threads)
      : partial_sums(arena.Take<float>(AddNormPartialSums(extents))) {
    const int64_t most = std::max({Gemm::ScratchBytes(), AttentionScratchBytes(extents),
                                   AddNormScratchBytes(extents), EmbedScratchBytes(extents),
                                   CrossEntropyScratchBytes(extents)});
    scratch_bytes = threads * RoundUp(most, kAlignment);
    scratch = arena.TakeBytes(scratch_bytes);
  }

  float* partial_sums = nullptr;
  std::byte* scratch = nullptr;
  int64_t scratch_bytes = 0;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, GemmProvider gemm)
      : isa_(ChooseIsa()), pool_(threads), crew_(pool_), gemm_(pool_, isa_, gemm) {}

  std::string Describe() const override {
    constexpr const char* kNames[] = {"baseline", "AVX2", "AVX-512", "AVX-512 with bf16", "AMX"};
    return fmt::format("cpu ({}, {} thread{})", kNames[static_cast<int>(isa_)], pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  bool HasNativeBf16() const override { return isa_ >= Isa::kAvx512Bf16; }

  // With AMX, oneDNN generates code for each shape, so there the shapes are kept few.
  int RowsToCompute(int used, int capacity) const override {
    return std::min(static_cast<int>(RoundUp(used, isa_ == Isa::kAmx ? 8 : 1)), capacity);
  }

  // Enough rows to repay reading a slice's weights, and few enough for its logits to stay in cache.
  int LogitRows(const Extents& extents) const override { return std::min(256, extents.rows); }

  Buffer Allocate(int64_t bytes, std::string_view name) override { return MapMemory(bytes, name); }
  Buffer AllocateHost(int64_t bytes, std::string_view name) override {
    return MapMemory(bytes, name);
  }
  int64_t FreeBytes() const override { return AvailableMemory(); }

  int64_t WorkspaceBytes(const Extents& extents) const override {
    Arena counter;
    const Workspace workspace(counter, extents, pool_.threads());
    return counter.used();
  }

  void Prepare(const Extents& extents) override {
    memory_ = MapMemory(WorkspaceBytes(extents), "the CPU's workspace");
    Arena arena(memory_.span());
    workspace_ = Workspace(arena, extents, pool_.threads());
    pool_.SetScratch({workspace_.scratch, static_cast<size_t>(workspace_.scratch_bytes)});
  }

  void Upload(void* to, const void* host, int64_t bytes) override { Copy(to, host, bytes); }
  void Download(void* host, const void* from, int64_t bytes) override { Copy(host, from, bytes); }
  void Copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memmove(to, from, bytes);
  }
  void Fill(void* to, uint8_t byte, int64_t bytes) override {
    if (bytes > 0) std::memset(to, byte, bytes);
  }
  void Synchronize() override {}
  void Prefetch(std::span<const MemoryRange> ranges) override { gemm_.Prefetch(ranges); }
  void Replay(const GraphKey& /*key*/, FunctionRef<void()> operations) override { operations(); }

  void ReserveMarks(int count) override { marks_.resize(std::max<size_t>(count, marks_.size())); }
  void Mark(int index) override { marks_.at(index) = Clock::now(); }
  double SecondsBetween(int first_mark, int second_mark) override {
    return std::chrono::duration<double>(marks_.at(second_mark) - marks_.at(first_mark)).count();
  }

  void Linear(const LinearArgs& args) override { gemm_.Linear(args); }
  void LinearBackwardInput(const LinearBackwardInputArgs& args) override {
    gemm_.LinearBackwardInput(args);
  }
  void LinearBackwardWeight(const LinearBackwardWeightArgs& args) override {
    gemm_.LinearBackwardWeight(args);
  }
  void Attention(const AttentionArgs& args) override { cpu::Attention(args, crew_); }
  void AttentionBackward(const AttentionBackwardArgs& args) override {
    cpu::AttentionBackward(args, crew_);
  }
  void JoinKeys(const JoinKeysArgs& args) override { cpu::JoinKeys(args, pool_); }
  void Rotate(const RotateArgs& args) override { cpu::Rotate(args, pool_); }
  void SwiGlu(const SwiGluArgs& args) override { cpu::SwiGlu(args, pool_); }
  void AddNorm(const AddNormArgs& args) override { cpu::AddNorm(args, pool_); }
  void AddNormBackward(const AddNormBackwardArgs& args) override {
    cpu::AddNormBackward(args, workspace_.partial_sums, pool_);
  }
  void ApplyGain(const ApplyGainArgs& args) override { cpu::ApplyGain(args, pool_); }
  void ReadStreams(const ReadStreamsArgs& args) override { cpu::ReadStreams(args, pool_); }
  void WriteStreams(const WriteStreamsArgs& args) override { cpu::WriteStreams(args, pool_); }
  void WriteStreamsBackward(const WriteStreamsBackwardArgs& args) override {
    cpu::WriteStreamsBackward(args, pool_);
  }
  void ReadStreamsBackward(const ReadStreamsBackwardArgs& args) override {
    cpu::ReadStreamsBackward(args, pool_);
  }
  void MixSources(const MixSourcesArgs& args) override { cpu::MixSources(args, pool_); }
  void MixSourcesBackward(const MixSourcesBackwardArgs& args) override {
    cpu::MixSourcesBackward(args, pool_);
  }
  void Embed(const EmbedArgs& args) override { cpu::Embed(args, pool_); }
  void EmbedBackward(const EmbedBackwardArgs& args) override { cpu::EmbedBackward(args, pool_); }
  void Exponentiate(const ExponentiateArgs& args) override { cpu::Exponentiate(args, pool_); }
  void CrossEntropy(const CrossEntropyArgs& args) override { cpu::CrossEntropy(args, pool_); }
  void TopTokens(const TopTokensArgs& args) override { cpu::TopTokens(args, pool_); }
  void CopyRows(const CopyRowsArgs& args) override {
    pool_.Run(args.count, int64_t{args.count} * args.to.cols, [&](const Share& share) {
      for (const RowMove& move : std::span(args.moves + share.first, args.moves + share.last)) {
        for (int row = 0; row < move.rows; ++row) {
          const Tensor to = args.to.Rows(move.to + row, 1);
          std::memcpy(to.data, args.from.Rows(move.from + row, 1).data, to.bytes());
        }
      }
    });
  }
  void SumSquares(const SumSquaresArgs& args) override { cpu::SumSquares(args, pool_); }
  void AdamW(const AdamWArgs& args) override { cpu::AdamW(args, pool_); }
  void Muon(const MuonArgs& args) override { cpu::Muon(args, gemm_, pool_); }
  void AddRows(const Tensor& operand, const Tensor& d_bias) override {
    cpu::AddRows(operand, d_bias, pool_);
  }
  void AddInOrder(const AddInOrderArgs& args) override { cpu::AddInOrder(args, pool_); }
  void Convert(const Tensor& to, const Tensor& from) override { cpu::Convert(to, from, pool_); }
  void Add(float* sum, const float* addend, int64_t count) override {
    cpu::Add(sum, addend, count, pool_);
  }

 private:
  Isa isa_;
  ThreadPool pool_;
  Crew crew_;
  Gemm gemm_;
  Buffer memory_;
  Workspace workspace_;
  std::vector<Clock::time_point> marks_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(int threads, GemmProvider gemm) {
  CHECK_GE(threads, 1);
  return std::make_unique<cpu::CpuBackend>(threads, gemm);
}

}  // namespace deeppipe
