// cuBLASLt is column-major, where a row-major matrix reads as its transpose. So we ask it for
// result^T = right^T left^T: its A is our right, and its B our left.
#include "runtime/cuda/gemm.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <compare>
#include <map>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime/cuda/cublaslt_api.h"
#include "runtime/cuda/sizes.h"

namespace deeppipe::cuda {
namespace {

template <typename Handle>
using Descriptor = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

// No kernel needs more alignment, so finer detail would only let addresses pick algorithms.
constexpr uint32_t kVectorBytes = 16;

uint32_t AlignmentOf(const void* data) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(data) | kVectorBytes);
}

struct MatrixShape {
  explicit MatrixShape(const Tensor& tensor)
      : dtype(tensor.dtype),
        rows(tensor.rows),
        cols(tensor.cols),
        stride(tensor.stride),
        alignment(AlignmentOf(tensor.data)) {}
  auto operator<=>(const MatrixShape&) const = default;

  DType dtype;
  int rows;
  int cols;
  int stride;
  uint32_t alignment;
};

// All that the choice of algorithm may depend on.
struct Problem {
  auto operator<=>(const Problem&) const = default;

  MatrixShape a;
  MatrixShape b;
  MatrixShape d;
  cublasOperation_t a_operation;
  cublasOperation_t b_operation;
  cublasLtEpilogue_t epilogue;
};

Problem ProblemOf(const Product& product) {
  const auto with_bias = product.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS;
  const auto without_bias = product.relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT;
  return {.a = MatrixShape(product.right),
          .b = MatrixShape(product.left),
          .d = MatrixShape(product.result),
          .a_operation = product.transpose_right ? CUBLAS_OP_T : CUBLAS_OP_N,
          .b_operation = product.transpose_left ? CUBLAS_OP_T : CUBLAS_OP_N,
          .epilogue = product.bias ? with_bias : without_bias};
}

// For rows that are not whole vectors, cuBLASLt may round the product before it adds the bias.
bool RoundsTwice(const Product& product) {
  const int strides = product.left.stride | product.right.stride | product.result.stride;
  return product.bias && product.result.dtype == DType::kBf16 &&
         strides * SizeOf(DType::kBf16) % kVectorBytes != 0;
}

struct Plan {
  Descriptor<cublasLtMatmulDesc_t> operation;
  Descriptor<cublasLtMatrixLayout_t> a;
  Descriptor<cublasLtMatrixLayout_t> b;
  Descriptor<cublasLtMatrixLayout_t> d;
  std::optional<cublasLtMatmulAlgo_t> algorithm;
};

class LtGemm final : public Gemm {
 public:
  LtGemm(int multiprocessors, AlgorithmTrial* trial)
      : Gemm(/*warns=*/trial == nullptr), multiprocessors_(multiprocessors), trial_(trial) {
    cublasLtHandle_t handle = nullptr;
    Check(api_.cublasLtCreate(&handle), "starting");
    handle_.reset(handle);
  }

  bool TryMultiply(const Queue& queue, const Product& product) override {
    // The heuristic is meant to allow for a bias's alignment, but users report faults.
    if (AlignmentOf(product.bias.data) < kVectorBytes || RoundsTwice(product)) return false;
    const Problem problem = ProblemOf(product);
    auto found = plans_.find(problem);
    if (found == plans_.end()) {
      found = plans_.emplace(problem, MakePlan(problem, product.bias.data)).first;
    }
    const Plan& plan = found->second;
    if (!plan.algorithm) return false;

    if (product.bias) Set(plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
    const float alpha = 1;
    const float beta = product.accumulate ? 1 : 0;
    Check(api_.cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, product.right.data,
                              plan.a.get(), product.left.data, plan.b.get(), &beta,
                              product.result.data, plan.d.get(), product.result.data, plan.d.get(),
                              &*plan.algorithm, queue.gemm_workspace, kGemmWorkspaceBytes,
                              queue.stream),
          "multiplying");
    return true;
  }

 private:
  void Check(cublasStatus_t status, const char* what) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw std::runtime_error(
        fmt::format("cuBLASLt failed while {}: {}", what, api_.cublasLtGetStatusString(status)));
  }

  template <typename Value>
  void Set(const Plan& plan, cublasLtMatmulDescAttributes_t attribute, Value value) const {
    Check(
        api_.cublasLtMatmulDescSetAttribute(plan.operation.get(), attribute, &value, sizeof(Value)),
        "describing a product");
  }

  Descriptor<cublasLtMatrixLayout_t> MakeLayout(const MatrixShape& shape) const {
    const cudaDataType type = shape.dtype == DType::kBf16 ? CUDA_R_16BF : CUDA_R_32F;
    cublasLtMatrixLayout_t layout = nullptr;
    Check(api_.cublasLtMatrixLayoutCreate(&layout, type, shape.cols, shape.rows, shape.stride),
          "describing a matrix");
    return {layout, api_.cublasLtMatrixLayoutDestroy};
  }

  Plan MakePlan(const Problem& problem, const void* bias) const {
    cublasLtMatmulDesc_t operation = nullptr;
    Check(api_.cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "describing a product");
    Plan plan = {.operation = {operation, api_.cublasLtMatmulDescDestroy},
                 .a = MakeLayout(problem.a),
                 .b = MakeLayout(problem.b),
                 .d = MakeLayout(problem.d)};
    Set<int32_t>(plan, CUBLASLT_MATMUL_DESC_TRANSA, problem.a_operation);
    Set<int32_t>(plan, CUBLASLT_MATMUL_DESC_TRANSB, problem.b_operation);
    Set<uint32_t>(plan, CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
    Set<int32_t>(plan, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, multiprocessors_);
    // The heuristic takes the bias's alignment from the pointer.
    if (bias != nullptr) Set(plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    plan.algorithm = ChooseAlgorithm(problem, plan);
    if (trial_ != nullptr) {
      trial_->algorithm =
          plan.algorithm ? fmt::format("{:016x}", fmt::join(plan.algorithm->data, "")) : "";
    }
    return plan;
  }

  Descriptor<cublasLtMatmulPreference_t> MakePreference(const Problem& problem) const {
    cublasLtMatmulPreference_t raw = nullptr;
    Check(api_.cublasLtMatmulPreferenceCreate(&raw), "describing a search");
    Descriptor<cublasLtMatmulPreference_t> preference(raw, api_.cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      Check(api_.cublasLtMatmulPreferenceSetAttribute(raw, attribute, &value, sizeof(value)),
            "describing a search");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kGemmWorkspaceBytes});
    // The parts of a split sum stay in fp32, and a second kernel adds them in order.
    uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    if (problem.d.dtype == DType::kF32) schemes |= CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.d.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.d.alignment);
    return preference;
  }

  std::optional<cublasLtMatmulAlgo_t> ChooseAlgorithm(const Problem& problem,
                                                      const Plan& plan) const {
    const int wanted = 1 + (trial_ != nullptr ? trial_->candidate : 0);
    if (wanted == 0) return std::nullopt;
    std::vector<cublasLtMatmulHeuristicResult_t> listed(wanted);
    int found = 0;
    const cublasStatus_t status = api_.cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), plan.operation.get(), plan.a.get(), plan.b.get(), plan.d.get(), plan.d.get(),
        MakePreference(problem).get(), wanted, listed.data(), &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return std::nullopt;
    Check(status, "choosing an algorithm");
    if (found < wanted || listed.back().state != CUBLAS_STATUS_SUCCESS) return std::nullopt;
    return listed.back().algo;
  }

  CublasLtApi api_;
  int multiprocessors_;
  AlgorithmTrial* trial_;
  Descriptor<cublasLtHandle_t> handle_{nullptr, api_.cublasLtDestroy};
  std::map<Problem, Plan> plans_;
};

}  // namespace

void Gemm::Multiply(const Queue& queue, const Product& product) {
  if (TryMultiply(queue, product)) return;
  if (std::exchange(warns_, false)) {
    fmt::print(stderr,
               "deeppipe: warning: cuBLASLt has no kernel for a product of {} by {} with {} terms, "
               "so a slow one of ours computes it; make model.hidden, model.ffn, "
               "train.microbatch_tokens and the vocabulary's size multiples of 8\n",
               product.result.rows, product.result.cols,
               product.transpose_left ? product.left.rows : product.left.cols);
  }
  PlainProduct(queue, product);
}

std::unique_ptr<Gemm> MakeGemm(int multiprocessors, AlgorithmTrial* trial) {
  return std::make_unique<LtGemm>(multiprocessors, trial);
}

}  // namespace deeppipe::cuda
