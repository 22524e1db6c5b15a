// The CUDA back end: one device, cuBLASLt for products and our kernels for the rest.
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <utility>

#include "runtime/arena.h"
#include "runtime/cuda/cuda.h"
#include "runtime/cuda/gemm.h"
#include "runtime/cuda/graphs.h"
#include "runtime/cuda/handles.h"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/peaks.h"
#include "runtime/cuda/row_sums.h"
#include "runtime/cuda/sizes.h"
#include "runtime/cuda/stream_backend.h"
#include "runtime/error.h"

namespace deeppipe {
namespace cuda {
namespace {

constexpr double kGibibyte = 1 << 30;

// Left free for what the driver allocates later: graphs, cuBLASLt's code and NCCL's buffers.
int64_t DriverReserveBytes(int64_t total) { return std::max(int64_t{1} << 30, total / 40); }

std::string BusId(int ordinal) {
  std::array<char, 32> text = {};
  Check(cudaDeviceGetPCIBusId(text.data(), text.size(), ordinal), "reading a GPU's bus id");
  return text.data();
}

// Freeing waits for the whole device, which after an error may be waiting for a peer for ever.
template <auto Free>
void ReleaseUnlessFailing(std::byte* data, int64_t /*bytes*/) {
  if (std::uncaught_exceptions() == 0) Free(data);
}

// Makes the device current.
cudaDeviceProp OpenDevice(int ordinal) {
  Check(cudaSetDevice(ordinal), "opening the GPU");
  cudaDeviceProp properties = {};
  Check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
  if (properties.major < 8) {
    throw UserError(
        "the {} has compute capability {}.{}, and deeppipe needs 8.0 (A100) or later; set "
        "runtime.device=cpu",
        properties.name, properties.major, properties.minor);
  }
  return properties;
}

class CudaBackend final : public StreamBackend {
 public:
  explicit CudaBackend(const CudaOptions& options)
      : options_(options),
        properties_(OpenDevice(options.ordinal)),
        bus_id_(BusId(options.ordinal)),
        queue_{.stream = stream_.get()},
        graphs_(stream_.get(), options.graphs) {}

  int ordinal() const override { return options_.ordinal; }
  const std::string& bus_id() const override { return bus_id_; }
  cudaStream_t stream() const override { return stream_.get(); }

  std::string Describe() const override {
    return fmt::format("cuda ({}, bus {})", properties_.name, bus_id_);
  }
  bool HasNativeBf16() const override { return true; }
  double NominalFlops(DType precision) const override {
    return cuda::NominalFlops(properties_.name, precision);
  }
  // A graph freezes shapes.
  int RowsToCompute(int /*used*/, int capacity) const override { return capacity; }

  int LogitRows(const Extents& extents) const override { return cuda::LogitRows(extents); }

  Buffer Allocate(int64_t bytes, std::string_view name) override {
    if (bytes == 0) return {};
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // Clears it.
      throw UserError(
          "{} has no room for {}, which needs {:.2f} GiB where {:.2f} GiB would fit; use more "
          "ranks, pipeline.recompute=true or a lower train.microbatch_tokens",
          Describe(), name, static_cast<double>(bytes) / kGibibyte,
          static_cast<double>(FreeBytes()) / kGibibyte);
    }
    Check(status, "allocating");
    Buffer buffer(static_cast<std::byte*>(data), bytes, ReleaseUnlessFailing<cudaFree>);
    Fill(data, 0, bytes);
    return buffer;
  }

  Buffer AllocateHost(int64_t bytes, std::string_view name) override {
    if (bytes == 0) return {};
    void* data = nullptr;
    const cudaError_t status = cudaMallocHost(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // Clears it.
      throw UserError("the host cannot pin {:.2f} GiB for {}; give the job more host memory",
                      static_cast<double>(bytes) / kGibibyte, name);
    }
    Check(status, "pinning host memory");
    std::memset(data, 0, bytes);
    return {static_cast<std::byte*>(data), bytes, ReleaseUnlessFailing<cudaFreeHost>};
  }

  int64_t FreeBytes() const override {
    size_t free = 0;
    size_t total = 0;
    Check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return std::max<int64_t>(
        static_cast<int64_t>(free) - DriverReserveBytes(static_cast<int64_t>(total)), 0);
  }

  int64_t WorkspaceBytes(const Extents& extents) const override {
    return cuda::WorkspaceBytes(extents);
  }

  void Prepare(const Extents& extents) override {
    CheckExtents(extents);
    graphs_.Clear();  // They hold the last workspace's address.
    workspace_ = Allocate(WorkspaceBytes(extents), "the workspace");
    gemm_ = MakeGemm(properties_.multiProcessorCount - kTransferMultiprocessors, options_.trial);
    Arena arena(workspace_.span());
    const int64_t parts = HeadPartsBytes(extents);
    queue_ = {stream_.get(),
              arena.TakeBytes(kGemmWorkspaceBytes),
              {arena.TakeBytes(parts), static_cast<size_t>(parts)}};
    side_queue_ = {side_stream_.get(), arena.TakeBytes(kGemmWorkspaceBytes)};
    sums_ = RowSums(stream_.get(), workspace_.span().subspan(arena.used()));
    // Loads the kernels that steps use outside their replays.
    auto* spare = workspace_.As<float>();
    Add(spare, spare + 1, 1);
    AddInOrder({.own = spare, .replicas = 1, .count = 1});
  }

  void Upload(void* to, const void* host, int64_t bytes) override {
    Move(to, host, bytes, cudaMemcpyHostToDevice);
  }
  void Download(void* host, const void* from, int64_t bytes) override {
    Move(host, from, bytes, cudaMemcpyDeviceToHost);
  }
  void Copy(void* to, const void* from, int64_t bytes) override {
    Move(to, from, bytes, cudaMemcpyDeviceToDevice);
  }
  void Fill(void* to, uint8_t byte, int64_t bytes) override {
    if (bytes == 0 || Idle()) return;
    Check(cudaMemsetAsync(to, byte, bytes, queue_.stream), "filling memory");
  }
  void Synchronize() override { Check(cudaStreamSynchronize(stream()), "running queued work"); }

  void Replay(const GraphKey& key, FunctionRef<void()> operations) override {
    const auto whole = [&] { sums_.Batch(operations); };
    if (rehearsing_) {
      graphs_.Prepare(key, whole);
    } else {
      graphs_.Replay(key, whole);
    }
  }

  void Rehearse(FunctionRef<void()> step) override {
    rehearsing_ = true;
    step();
    rehearsing_ = false;
  }

  // A branch of the graph. It fills the gaps between kernels, and the multiprocessors that a weight
  // gradient's few tiles leave idle. Outside a graph the events would cost more than that.
  void Beside(FunctionRef<void()> operations) override {
    if (!graphs_.recording()) return operations();
    Follow(side_stream_.get(), stream_.get());
    forked_ = true;
    std::swap(queue_, side_queue_);
    operations();
    std::swap(queue_, side_queue_);
  }
  void Rejoin() override {
    if (std::exchange(forked_, false)) Follow(stream_.get(), side_stream_.get());
  }

  void ReserveMarks(int count) override {
    while (std::ssize(marks_) < count) marks_.push_back(MakeEvent(cudaEventDefault));
  }
  void Mark(int index) override {
    if (Idle()) return;
    Check(cudaEventRecord(marks_.at(index).get(), stream()), "marking the time");
  }
  double SecondsBetween(int first_mark, int second_mark) override {
    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, marks_.at(first_mark).get(),
                               marks_.at(second_mark).get()),
          "reading the time");
    return milliseconds / 1e3;
  }
  void BeginRange(const char* name) override { nvtxRangePushA(name); }
  void EndRange() override { nvtxRangePop(); }

  // cuBLASLt's GELU is the tanh form, so only the bias and ReLU are fused.
  void Linear(const LinearArgs& args) override {
    const bool gelu = args.activation == Activation::kGelu;
    const bool relu = args.activation == Activation::kRelu;
    const Tensor& sum = gelu && args.pre_activation ? args.pre_activation : args.y;
    const Product product = {.left = args.x,
                             .right = args.weight,
                             .transpose_right = true,
                             .result = sum,
                             .bias = args.bias,
                             .relu = relu};
    if (!gemm_->TryMultiply(queue_, product)) MultiplyUnfused(product);
    if (gelu) Activate(queue_, {.x = sum, .activation = Activation::kGelu, .y = args.y});
  }

  void LinearBackwardInput(const LinearBackwardInputArgs& args) override {
    gemm_->Multiply(
        queue_,
        {.left = args.dy, .right = args.weight, .result = args.dx, .accumulate = args.accumulate});
    if (args.activation != Activation::kNone) ActivateBackward(queue_, args, sums_);
  }

  void LinearBackwardWeight(const LinearBackwardWeightArgs& args) override {
    gemm_->Multiply(queue_, {.left = args.dy,
                             .transpose_left = true,
                             .right = args.x,
                             .result = args.d_weight,
                             .accumulate = true});
  }

  void Attention(const AttentionArgs& args) override {
    (SuitsLongKernels(args) ? LongAttention : cuda::Attention)(queue_, args);
  }
  void AttentionBackward(const AttentionBackwardArgs& args) override {
    (SuitsLongKernels(args) ? LongAttentionBackward : cuda::AttentionBackward)(queue_, args, sums_);
  }
  void JoinKeys(const JoinKeysArgs& args) override { cuda::JoinKeys(queue_, args); }
  void Rotate(const RotateArgs& args) override { cuda::Rotate(queue_, args); }
  void SwiGlu(const SwiGluArgs& args) override { cuda::SwiGlu(queue_, args); }
  void AddNorm(const AddNormArgs& args) override { cuda::AddNorm(queue_, args); }
  void AddNormBackward(const AddNormBackwardArgs& args) override {
    cuda::AddNormBackward(queue_, args, sums_);
  }
  void ApplyGain(const ApplyGainArgs& args) override { cuda::ApplyGain(queue_, args); }
  void ReadStreams(const ReadStreamsArgs& args) override { cuda::ReadStreams(queue_, args); }
  void WriteStreams(const WriteStreamsArgs& args) override { cuda::WriteStreams(queue_, args); }
  void WriteStreamsBackward(const WriteStreamsBackwardArgs& args) override {
    cuda::WriteStreamsBackward(queue_, args);
  }
  void ReadStreamsBackward(const ReadStreamsBackwardArgs& args) override {
    cuda::ReadStreamsBackward(queue_, args);
  }
  void MixSources(const MixSourcesArgs& args) override { cuda::MixSources(queue_, args); }
  void MixSourcesBackward(const MixSourcesBackwardArgs& args) override {
    cuda::MixSourcesBackward(queue_, args);
  }
  void Embed(const EmbedArgs& args) override { cuda::Embed(queue_, args); }
  void EmbedBackward(const EmbedBackwardArgs& args) override { cuda::EmbedBackward(queue_, args); }
  void Exponentiate(const ExponentiateArgs& args) override { cuda::Exponentiate(queue_, args); }
  void CrossEntropy(const CrossEntropyArgs& args) override { cuda::CrossEntropy(queue_, args); }
  void TopTokens(const TopTokensArgs& args) override { cuda::TopTokens(queue_, args); }
  void CopyRows(const CopyRowsArgs& args) override { cuda::CopyRows(queue_, args); }
  void SumSquares(const SumSquaresArgs& args) override { cuda::SumSquares(queue_, args); }
  void AdamW(const AdamWArgs& args) override { cuda::AdamW(queue_, args); }
  void Muon(const MuonArgs& args) override {
    cuda::Muon(queue_, args, [&](const Product& product) { gemm_->Multiply(queue_, product); });
  }
  void AddRows(const Tensor& operand, const Tensor& d_bias) override {
    cuda::AddRows(queue_, operand, d_bias, sums_);
  }
  void AddInOrder(const AddInOrderArgs& args) override { cuda::AddInOrder(queue_, args); }
  void AddInOrderOn(cudaStream_t stream, const AddInOrderArgs& args) override {
    cuda::AddInOrder({.stream = stream}, args);
  }
  void Convert(const Tensor& to, const Tensor& from) override { cuda::Convert(queue_, to, from); }
  void Add(float* sum, const float* addend, int64_t count) override {
    cuda::Add(queue_, sum, addend, count);
  }

 private:
  // The result starts as the bias, so that it is rounded once, as the fused form's is.
  void MultiplyUnfused(Product product) {
    const Tensor bias = std::exchange(product.bias, {});
    const bool relu = std::exchange(product.relu, false);
    const Tensor& y = product.result;
    if (bias) Activate(queue_, {.bias = bias, .y = y});
    product.accumulate = static_cast<bool>(bias);
    gemm_->Multiply(queue_, product);
    if (relu) Activate(queue_, {.x = y, .activation = Activation::kRelu, .y = y});
  }

  void Move(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) const {
    if (bytes == 0 || to == from || Idle()) return;
    Check(cudaMemcpyAsync(to, from, bytes, kind, queue_.stream), "copying memory");
  }

  bool Idle() const { return rehearsing_ && !graphs_.recording(); }

  void Follow(cudaStream_t follower, cudaStream_t leader) const {
    Check(cudaEventRecord(branch_.get(), leader), "branching a graph");
    Check(cudaStreamWaitEvent(follower, branch_.get(), 0), "branching a graph");
  }

  CudaOptions options_;
  cudaDeviceProp properties_;
  std::string bus_id_;
  Stream stream_ = MakeStream(/*priority=*/0);
  Stream side_stream_ = MakeStream(/*priority=*/0);
  Event branch_ = MakeEvent(cudaEventDisableTiming);
  Queue queue_;  // Where operations go now.
  Queue side_queue_;
  RowSums sums_{stream_.get()};
  bool forked_ = false;
  bool rehearsing_ = false;
  std::unique_ptr<Gemm> gemm_;
  Graphs graphs_;
  std::vector<Event> marks_;
  Buffer workspace_;  // Last, so that freeing it ends all work before the others go.
};

}  // namespace

}  // namespace cuda

CudaDevices FindCudaDevices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    return {.why_none = fmt::format("there is no NVIDIA driver, or it is too old for CUDA {}",
                                    CUDART_VERSION / 1000)};
  }
  if (status != cudaSuccess || count == 0) {
    return {.why_none =
                fmt::format("CUDA finds no usable device ({})", cudaGetErrorString(status))};
  }
  CudaDevices devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) devices.bus_ids.push_back(cuda::BusId(ordinal));
  return devices;
}

std::unique_ptr<Backend> MakeCudaBackend(const CudaOptions& options) {
  return std::make_unique<cuda::CudaBackend>(options);
}

}  // namespace deeppipe
