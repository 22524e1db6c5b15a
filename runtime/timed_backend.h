// A back end that times each operation of another.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/backend.h"

namespace deeppipe {

// It changes no result. On a GPU it replays no graphs and waits now and then, so a run is slower.
class TimedBackend final : public Backend {
 public:
  explicit TimedBackend(std::unique_ptr<Backend> inner);

  // Forgets the operations so far.
  void Reset();
  // A table of the operations' times and rates, beside the device's ceilings, which it measures.
  std::string Report();

  std::string Describe() const override { return inner_->Describe(); }
  bool HasNativeBf16() const override { return inner_->HasNativeBf16(); }
  double NominalFlops(DType precision) const override { return inner_->NominalFlops(precision); }
  int RowsToCompute(int used, int capacity) const override {
    return inner_->RowsToCompute(used, capacity);
  }
  int LogitRows(const Extents& extents) const override { return inner_->LogitRows(extents); }
  Buffer Allocate(int64_t bytes, std::string_view name) override {
    return inner_->Allocate(bytes, name);
  }
  Buffer AllocateHost(int64_t bytes, std::string_view name) override {
    return inner_->AllocateHost(bytes, name);
  }
  int64_t FreeBytes() const override { return inner_->FreeBytes(); }
  int64_t WorkspaceBytes(const Extents& extents) const override {
    return inner_->WorkspaceBytes(extents);
  }
  void Prepare(const Extents& extents) override;
  void Upload(void* to, const void* host, int64_t bytes) override {
    inner_->Upload(to, host, bytes);
  }
  void Download(void* host, const void* from, int64_t bytes) override {
    inner_->Download(host, from, bytes);
  }
  void Synchronize() override { inner_->Synchronize(); }
  void Prefetch(std::span<const MemoryRange> ranges) override { inner_->Prefetch(ranges); }
  void Replay(const GraphKey& /*key*/, FunctionRef<void()> operations) override { operations(); }
  void ReserveMarks(int count) override { inner_->ReserveMarks(kOwnMarks + count); }
  void Mark(int index) override { inner_->Mark(kOwnMarks + index); }
  double SecondsBetween(int first_mark, int second_mark) override {
    return inner_->SecondsBetween(kOwnMarks + first_mark, kOwnMarks + second_mark);
  }
  void BeginRange(const char* name) override { inner_->BeginRange(name); }
  void EndRange() override { inner_->EndRange(); }

  void Copy(void* to, const void* from, int64_t bytes) override;
  void Fill(void* to, uint8_t byte, int64_t bytes) override;
  void Linear(const LinearArgs& args) override;
  void LinearBackwardInput(const LinearBackwardInputArgs& args) override;
  void LinearBackwardWeight(const LinearBackwardWeightArgs& args) override;
  void Attention(const AttentionArgs& args) override;
  void AttentionBackward(const AttentionBackwardArgs& args) override;
  void JoinKeys(const JoinKeysArgs& args) override;
  void Rotate(const RotateArgs& args) override;
  void SwiGlu(const SwiGluArgs& args) override;
  void AddNorm(const AddNormArgs& args) override;
  void AddNormBackward(const AddNormBackwardArgs& args) override;
  void ApplyGain(const ApplyGainArgs& args) override;
  void ReadStreams(const ReadStreamsArgs& args) override;
  void WriteStreams(const WriteStreamsArgs& args) override;
  void WriteStreamsBackward(const WriteStreamsBackwardArgs& args) override;
  void ReadStreamsBackward(const ReadStreamsBackwardArgs& args) override;
  void MixSources(const MixSourcesArgs& args) override;
  void MixSourcesBackward(const MixSourcesBackwardArgs& args) override;
  void Embed(const EmbedArgs& args) override;
  void EmbedBackward(const EmbedBackwardArgs& args) override;
  void Exponentiate(const ExponentiateArgs& args) override;
  void CrossEntropy(const CrossEntropyArgs& args) override;
  void TopTokens(const TopTokensArgs& args) override { inner_->TopTokens(args); }
  void CopyRows(const CopyRowsArgs& args) override { inner_->CopyRows(args); }
  void SumSquares(const SumSquaresArgs& args) override;
  void AdamW(const AdamWArgs& args) override;
  void Muon(const MuonArgs& args) override;
  void AddInOrder(const AddInOrderArgs& args) override { inner_->AddInOrder(args); }
  void Convert(const Tensor& to, const Tensor& from) override;
  void AddRows(const Tensor& operand, const Tensor& d_bias) override;
  void Add(float* sum, const float* addend, int64_t count) override;

 private:
  static constexpr int kMostPending = 1024;
  static constexpr int kOwnMarks = 2 * kMostPending;

  // Products and attention over long sequences are judged by their arithmetic, and the rest by the
  // bytes of their arguments.
  struct Cost {
    int64_t flops = 0;
    int64_t bytes = 0;
  };
  struct Total {
    std::string_view name;
    int64_t calls = 0;
    double seconds = 0;
    double flops = 0;
    double bytes = 0;
  };

  void Time(std::string_view name, Cost cost, FunctionRef<void()> operation);
  void CollectPending();
  double MeasureBandwidth();
  template <typename T>
  std::vector<T> Fetch(const T* from, int count);
  int64_t Elements(const Segment* segments, int count);
  int64_t FlopsPerProduct(const AttentionArgs& args);

  std::unique_ptr<Backend> inner_;
  DType precision_ = DType::kF32;
  std::vector<Total> totals_;
  std::vector<size_t> pending_;  // Into `totals_`. Operation i lies between marks 2i and 2i + 1.
};

}  // namespace deeppipe
