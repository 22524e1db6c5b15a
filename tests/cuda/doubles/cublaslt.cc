// A strict double of cuBLASLt: column-major products by plain loops, after checking the manual's
// rules. It has no fused epilogue for an odd leading dimension, which exercises the unfused path,
// and nothing at all for a dimension of 3, which exercises the plain kernel.
#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <vector>

#include "runtime/bf16.h"
#include "tests/cuda/doubles/device.h"
#include "tests/cuda/doubles/memory.h"
#include "tests/cuda/doubles/require.h"

namespace deeppipe::doubles {
namespace {

constexpr int kAlgorithms = 2;

struct Layout {
  cudaDataType type;
  int64_t rows;
  int64_t cols;
  int64_t leading;

  size_t bytes() const { return ((cols - 1) * leading + rows) * (type == CUDA_R_16BF ? 2 : 4); }
};

struct Operation {
  int32_t a_operation = CUBLAS_OP_N;
  int32_t b_operation = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  int32_t multiprocessors = 0;

  bool Has(cublasLtEpilogue_t part) const { return (epilogue & part) != 0; }
};

// What an algorithm was chosen for. It travels in cublasLtMatmulAlgo_t.
struct Promise {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};  // Of A, B, C and D.
  int32_t place = 0;                                          // In the heuristic's list.
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
};
static_assert(sizeof(Promise) <= sizeof(cublasLtMatmulAlgo_t));

struct Context {
  std::map<const void*, cudaStream_t> workspace_users;
};

template <typename Own, typename Handle>
Own& As(Handle handle) {
  Require(handle != nullptr, "cuBLASLt was given a null descriptor");
  return *reinterpret_cast<Own*>(handle);
}

template <typename Own, typename Handle>
cublasStatus_t Create(Handle* handle, Own value) {
  *handle = reinterpret_cast<Handle>(new Own(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Own, typename Handle>
cublasStatus_t Destroy(Handle handle) {
  delete &As<Own>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Field>
cublasStatus_t Assign(Field& field, const void* value, size_t bytes) {
  if (bytes != sizeof(Field)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

uint32_t AlignmentOf(const void* data) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(data) | 256);
}

struct Problem {
  Operation operation;
  std::array<Layout, 4> layouts;  // Of A, B, C and D.

  bool a_transposed() const { return operation.a_operation == CUBLAS_OP_T; }
  bool b_transposed() const { return operation.b_operation == CUBLAS_OP_T; }
  int64_t m() const { return layouts[3].rows; }
  int64_t n() const { return layouts[3].cols; }
  int64_t k() const { return a_transposed() ? layouts[0].rows : layouts[0].cols; }

  void Check() const {
    const auto& [a, b, c, d] = layouts;
    Require((a_transposed() ? a.cols : a.rows) == m() &&
                (b_transposed() ? b.rows : b.cols) == n() &&
                (b_transposed() ? b.cols : b.rows) == k() && c.rows == m() && c.cols == n(),
            "the shapes of a product disagree");
    Require(a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F),
            "cuBLASLt has no product of these types");
    Require(!operation.Has(CUBLASLT_EPILOGUE_BIAS) || operation.bias != nullptr,
            "a bias epilogue lacks its pointer");
    Require(operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT ||
                (operation.epilogue & ~CUBLASLT_EPILOGUE_RELU_BIAS) == 0,
            "an epilogue is not exact");
  }
};

// As a dense column-major matrix.
std::vector<float> Read(const void* data, const Layout& layout, bool transposed) {
  std::vector<float> values(layout.rows * layout.cols);
  for (int64_t col = 0; col < layout.cols; ++col) {
    for (int64_t row = 0; row < layout.rows; ++row) {
      const int64_t at = col * layout.leading + row;
      values[transposed ? row * layout.cols + col : col * layout.rows + row] =
          layout.type == CUDA_R_16BF ? ToFloat(static_cast<const Bf16*>(data)[at])
                                     : static_cast<const float*>(data)[at];
    }
  }
  return values;
}

struct Call {
  Problem problem;
  float alpha;
  float beta;
  std::array<const void*, 3> inputs;  // A, B and C.
  void* output;

  void Run() const {
    const auto& [operation, layouts] = problem;
    const int64_t m = problem.m();
    const int64_t k = problem.k();
    const std::vector<float> a = Read(inputs[0], layouts[0], problem.a_transposed());
    const std::vector<float> b = Read(inputs[1], layouts[1], problem.b_transposed());
    const std::vector<float> c =
        beta == 0 ? std::vector<float>(m * problem.n()) : Read(inputs[2], layouts[2], false);
    const std::vector<float> bias = operation.Has(CUBLASLT_EPILOGUE_BIAS)
                                        ? Read(operation.bias, {layouts[3].type, m, 1, m}, false)
                                        : std::vector<float>(m);
    // As the real one does, on an H100.
    const bool rounds_early = layouts[3].type == CUDA_R_16BF && layouts[3].leading % 8 != 0;
    for (int64_t col = 0; col < problem.n(); ++col) {
      std::vector<float> sums(m);
      for (int64_t i = 0; i < k; ++i) {
        const float factor = b[col * k + i];
        for (int64_t row = 0; row < m; ++row) sums[row] += a[i * m + row] * factor;
      }
      for (int64_t row = 0; row < m; ++row) {
        const float sum = alpha * sums[row] + beta * c[col * m + row];
        Write(row, col, (rounds_early ? ToFloat(ToBf16(sum)) : sum) + bias[row]);
      }
    }
  }

  void Write(int64_t row, int64_t col, float value) const {
    if (problem.operation.Has(CUBLASLT_EPILOGUE_RELU)) value = std::max(value, 0.0F);
    const int64_t at = col * problem.layouts[3].leading + row;
    if (problem.layouts[3].type == CUDA_R_16BF) {
      static_cast<Bf16*>(output)[at] = ToBf16(value);
    } else {
      static_cast<float*>(output)[at] = value;
    }
  }

  void Check(const Promise& promise) const {
    problem.Check();
    Require(promise.m == problem.m() && promise.n == problem.n() && promise.k == problem.k(),
            "an algorithm was chosen for another shape");
    for (size_t i = 0; i < problem.layouts.size(); ++i) {
      const void* data = i < inputs.size() ? inputs[i] : output;
      Require(IsDevice(data, problem.layouts[i].bytes()), "a matrix is outside device memory");
      Require(AlignmentOf(data) >= promise.alignments[i], "a matrix is less aligned than promised");
    }
    Require(output != inputs[0] && output != inputs[1], "a product overwrites its own operand");
    if (!problem.operation.Has(CUBLASLT_EPILOGUE_BIAS)) return;
    const Layout bias = {problem.layouts[3].type, problem.m(), 1, problem.m()};
    Require(IsDevice(problem.operation.bias, bias.bytes()), "a bias is outside device memory");
    Require(AlignmentOf(problem.operation.bias) >= 16, "a bias is not aligned to 16 bytes");
  }
};

}  // namespace
}  // namespace deeppipe::doubles

// NOLINTBEGIN(readability-*,google-build-using-namespace): cuBLASLt's names.
using namespace deeppipe::doubles;

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "invalid use"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  Require(!IsCapturing(), "cuBLASLt was started while capturing a graph");
  return Create(handle, Context{});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return Destroy<Context>(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t leading) {
  Require(type == CUDA_R_32F || type == CUDA_R_16BF, "a matrix has an unknown type");
  const Layout own = {type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), leading};
  Require(own.rows > 0 && own.cols > 0 && leading >= own.rows, "a matrix has an invalid shape");
  return Create(layout, own);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  Require(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F, "a product is not summed in fp32");
  return Create(operation, Operation{});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return Destroy<Operation>(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  Operation& own = As<Operation>(operation);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return Assign(own.a_operation, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return Assign(own.b_operation, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) return Assign(own.epilogue, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET) {
    return Assign(own.multiprocessors, value, bytes);
  }
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return Assign(own.bias, value, bytes);
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Create(preference, Promise{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return Destroy<Promise>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  Promise& own = As<Promise>(preference);
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
    return Assign(own.workspace_bytes, value, bytes);
  }
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) {
    return Assign(own.reduction_schemes, value, bytes);
  }
  return Assign(own.alignments.at(attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES), value,
                bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  const Problem problem = {As<Operation>(operation),
                           {As<Layout>(a), As<Layout>(b), As<Layout>(c), As<Layout>(d)}};
  problem.Check();
  Promise promise = As<Promise>(preference);
  Require(wanted == 1 || std::getenv("DOUBLES_SEVERAL_ALGORITHMS") != nullptr,
          "several algorithms invite a choice by timing");
  Require(As<Layout>(d).type == CUDA_R_32F ||
              (promise.reduction_schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
          "a split sum may be rounded to bf16");
  *found = 0;
  if (problem.m() == 3 || problem.n() == 3 || problem.k() == 3) return CUBLAS_STATUS_SUCCESS;
  if (problem.operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT && As<Layout>(d).leading % 2 == 1) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  promise.m = problem.m();
  promise.n = problem.n();
  promise.k = problem.k();
  for (; *found < std::min(wanted, kAlgorithms); ++*found) {
    promise.place = *found;
    results[*found] = {.workspaceSize = promise.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS};
    std::memcpy(&results[*found].algo, &promise, sizeof(promise));
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Call call = {.problem = {As<Operation>(operation),
                                 {As<Layout>(a_layout), As<Layout>(b_layout), As<Layout>(c_layout),
                                  As<Layout>(d_layout)}},
                     .alpha = *static_cast<const float*>(alpha),
                     .beta = *static_cast<const float*>(beta),
                     .inputs = {a, b, c},
                     .output = d};
  const Promise& promise = As<const Promise>(algorithm);
  call.Check(promise);
  Require(workspace_bytes >= promise.workspace_bytes && IsDevice(workspace, workspace_bytes) &&
              AlignmentOf(workspace) == 256,
          "the workspace is too small or not aligned to 256 bytes");
  Require(As<Context>(handle).workspace_users.emplace(workspace, stream).first->second == stream,
          "two streams share a workspace");
  EnqueueWork(stream, [call] {
    ++Count().products;
    call.Run();
  });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-*,google-build-using-namespace)
