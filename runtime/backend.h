// The contract between the model and a device.
#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/function_ref.h"
#include "runtime/muon.h"
#include "runtime/operations.h"
#include "runtime/streams.h"
#include "runtime/tensor.h"

namespace deeppipe {

// An owned block of memory, aligned to kAlignment. It must not outlive its back end.
class Buffer {
 public:
  using Release = void (*)(std::byte* data, int64_t bytes);

  Buffer() = default;
  Buffer(std::byte* data, int64_t bytes, Release release) : data_(data, {release, bytes}) {}

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().bytes : 0; }
  std::span<std::byte> span() const { return {data(), static_cast<size_t>(size())}; }

  template <typename T>
  T* As() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Deleter {
    Release release;
    int64_t bytes;
    void operator()(std::byte* data) const { release(data, bytes); }
  };
  std::unique_ptr<std::byte, Deleter> data_;
};

// Bounds on the shapes that operations will be given.
struct Extents {
  DType precision = DType::kF32;
  int rows = 0;  // Of any activation.
  int hidden = 0;
  int widest = 0;  // The most columns that a product inside a layer writes.
  int heads = 0;
  int logits = 0;  // The most tokens in one slice of the vocabulary.
  bool long_grouped_heads =
      false;  // Whether attention has both long sequences and groups of heads.
  int window_slices = 1;
  int head_width = heads > 0 ? hidden / heads : 0;

  // The width of attention's queries.
  int attended() const { return heads * head_width; }
  // A norm takes the stream, or one head.
  int widest_norm() const { return std::max(hidden, head_width); }
  // Of any sequence of keys.
  int key_rows() const { return rows * window_slices; }
};

// Names a run of operations whose arguments are the same every time.
struct GraphKey {
  const void* owner = nullptr;
  int kind = 0;
  const void* activations = nullptr;  // The slots that it is bound to.
  const void* gradients = nullptr;

  auto operator<=>(const GraphKey&) const = default;
};

using MemoryRange = std::span<const std::byte>;

// One device and one in-order queue of work on it. Calls may return before the work is done; only
// Synchronize waits. Operations never allocate, and their results depend on their arguments' shapes
// and values alone: not on addresses, threads or timing.
class Backend {
 public:
  virtual ~Backend() = default;

  // For people: "cpu (AVX2, 2 threads)", or a GPU's name and bus id.
  virtual std::string Describe() const = 0;
  // Whether bf16 is the faster precision here. Both always work.
  virtual bool HasNativeBf16() const = 0;
  // The peak that the device's maker gives, in operations a second, or 0 if we do not know it.
  virtual double NominalFlops(DType /*precision*/) const { return 0; }
  // How many rows to compute of a micro-batch that fills `used` of its `capacity`.
  virtual int RowsToCompute(int used, int capacity) const = 0;
  // How many rows of logits to hold at a time.
  virtual int LogitRows(const Extents& extents) const = 0;

  // Memory. Both kinds start as zeros. `name` appears in the error when there is no room.
  virtual Buffer Allocate(int64_t bytes, std::string_view name) = 0;
  // Host memory that Upload and Download reach without blocking.
  virtual Buffer AllocateHost(int64_t bytes, std::string_view name) = 0;
  // What can still be allocated, shared with every other rank on the same device.
  virtual int64_t FreeBytes() const = 0;
  // What the back end itself will use of that once `Prepare` has run.
  virtual int64_t WorkspaceBytes(const Extents& extents) const = 0;
  // Allocates the workspace. It comes before the first operation.
  virtual void Prepare(const Extents& extents) = 0;

  // The host side of these two must stay untouched until the next Synchronize.
  virtual void Upload(void* to, const void* host, int64_t bytes) = 0;
  virtual void Download(void* host, const void* from, int64_t bytes) = 0;
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void Fill(void* to, uint8_t byte, int64_t bytes) = 0;
  virtual void Synchronize() = 0;
  // A hint that this memory is needed after the next few operations. It replaces the last hint.
  virtual void Prefetch(std::span<const MemoryRange> /*ranges*/) {}

  // Queues what `operations` queues. A back end may record that once per key and replay it, so
  // `operations` may call only Copy, Fill, Prefetch and the operations below. What they add into
  // the gradients of biases, gains and gates may arrive as late as the replay's end.
  virtual void Replay(const GraphKey& key, FunctionRef<void()> operations) = 0;
  // Gets ready for the replays that `step` makes, so that later ones neither load nor allocate.
  // Outside them `step` may only move and fill memory and set marks. None of it runs, and it may
  // not be called.
  virtual void Rehearse(FunctionRef<void()> /*step*/) {}
  // Queues operations that may run beside those queued after them, up to the next Rejoin, which
  // must come within the same replay. Neither side may write what the other uses, and these
  // may not add into the gradient of a bias, a gain or a gate.
  virtual void Beside(FunctionRef<void()> operations) { operations(); }
  virtual void Rejoin() {}

  // Timing. A mark notes when the queue reaches it, and can be read after Synchronize.
  virtual void ReserveMarks(int count) = 0;
  virtual void Mark(int index) = 0;
  virtual double SecondsBetween(int first_mark, int second_mark) = 0;
  // Names a stretch of calls for an outside profiler.
  virtual void BeginRange(const char* /*name*/) {}
  virtual void EndRange() {}

  // Operations; operations.h, streams.h and muon.h define them.
  virtual void Linear(const LinearArgs& args) = 0;
  virtual void LinearBackwardInput(const LinearBackwardInputArgs& args) = 0;
  virtual void LinearBackwardWeight(const LinearBackwardWeightArgs& args) = 0;
  virtual void Attention(const AttentionArgs& args) = 0;
  virtual void AttentionBackward(const AttentionBackwardArgs& args) = 0;
  virtual void JoinKeys(const JoinKeysArgs& args) = 0;
  virtual void Rotate(const RotateArgs& args) = 0;
  virtual void SwiGlu(const SwiGluArgs& args) = 0;
  virtual void AddNorm(const AddNormArgs& args) = 0;
  virtual void AddNormBackward(const AddNormBackwardArgs& args) = 0;
  virtual void ApplyGain(const ApplyGainArgs& args) = 0;
  virtual void ReadStreams(const ReadStreamsArgs& args) = 0;
  virtual void WriteStreams(const WriteStreamsArgs& args) = 0;
  virtual void WriteStreamsBackward(const WriteStreamsBackwardArgs& args) = 0;
  virtual void ReadStreamsBackward(const ReadStreamsBackwardArgs& args) = 0;
  virtual void MixSources(const MixSourcesArgs& args) = 0;
  virtual void MixSourcesBackward(const MixSourcesBackwardArgs& args) = 0;
  virtual void Embed(const EmbedArgs& args) = 0;
  virtual void EmbedBackward(const EmbedBackwardArgs& args) = 0;
  virtual void Exponentiate(const ExponentiateArgs& args) = 0;
  virtual void CrossEntropy(const CrossEntropyArgs& args) = 0;
  virtual void TopTokens(const TopTokensArgs& args) = 0;
  virtual void CopyRows(const CopyRowsArgs& args) = 0;
  virtual void SumSquares(const SumSquaresArgs& args) = 0;
  virtual void AdamW(const AdamWArgs& args) = 0;
  virtual void Muon(const MuonArgs& args) = 0;
  virtual void AddInOrder(const AddInOrderArgs& args) = 0;
  // to = from, where `from` is fp32 and `to` an operand. Both are dense.
  virtual void Convert(const Tensor& to, const Tensor& from) = 0;
  // Adds the rows of an operand into the gradient of a bias.
  virtual void AddRows(const Tensor& operand, const Tensor& d_bias) = 0;
  // sum += addend
  virtual void Add(float* sum, const float* addend, int64_t count) = 0;
};

}  // namespace deeppipe
