// Muon, on as many matrices at a time as the room holds. A grid's z counts those matrices.
#include <utility>

#include "runtime/cuda/kernels/groups.cuh"

namespace deeppipe::cuda {
namespace {

struct MuonBatch {
  const MuonMatrix* matrices;
  const AdamScalars* scalars;
  MuonRoom room;   // The first matrix's.
  int64_t stride;  // In bytes, from one matrix's room to the next.
  int64_t size;
  float weight_decay;
  float update_scale;
};

template <typename T>
__device__ __forceinline__ T* InOwnRoom(void* first, int64_t stride) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(first) + blockIdx.z * stride);
}

// Calls body(first, count) for this thread's groups of the block's run.
template <typename Body>
__device__ __forceinline__ void OverRun(int64_t size, Body body) {
  const int64_t start = int64_t{blockIdx.x} * kMaxSegmentSize;
  const int length =
      size - start < kMaxSegmentSize ? static_cast<int>(size - start) : kMaxSegmentSize;
  for (int offset = Thread() * kGroup; offset < length; offset += kBlock * kGroup) {
    body(start + offset, length - offset);
  }
}

// Leaves the update in place of the gradients.
__global__ void __launch_bounds__(kBlock) MuonMomentumKernel(MuonBatch batch) {
  if (batch.scalars->skip != 0) return;
  const MuonMatrix matrix = batch.matrices[blockIdx.z];
  const float fresh = (1 - kMuonMomentum) * batch.scalars->gradient_scale;
  double squares = 0;
  OverRun(batch.size, [&](int64_t first, int count) {
    Floats update = Load(matrix.gradients + first, count);
    Floats m = Load(matrix.momentum + first, count);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float g = fresh * update.at[i];
      m.at[i] = kMuonMomentum * m.at[i] + g;
      update.at[i] = kMuonMomentum * m.at[i] + g;
      squares += double{update.at[i]} * update.at[i];
    }
    Store(matrix.momentum + first, count, m);
    Store(matrix.gradients + first, count, update);
  });
  squares = OverTeam(kBlock, squares, Plus());
  if (Thread() == 0) InOwnRoom<double>(batch.room.sums, batch.stride)[blockIdx.x] = squares;
}

__global__ void __launch_bounds__(kBlock) MuonNormalizeKernel(MuonBatch batch) {
  const double* sums = InOwnRoom<double>(batch.room.sums, batch.stride);
  double squares = 0;
  for (unsigned run = threadIdx.x; run < gridDim.x; run += kBlock) squares += sums[run];
  squares = OverTeam(kBlock, squares, Plus());
  const float scale = 1 / fmaxf(sqrtf(static_cast<float>(squares)), kMuonLeastNorm);
  float* gradients = batch.matrices[blockIdx.z].gradients;
  Bf16* x = InOwnRoom<Bf16>(batch.room.x.data, batch.stride);
  OverRun(batch.size, [&](int64_t first, int count) {
    Floats update = Load(gradients + first, count);
#pragma unroll
    for (float& value : update.at) value *= scale;
    Store(x + first, count, update);
    Store(gradients + first, count, {});
  });
}

__global__ void __launch_bounds__(kBlock) MuonPolynomialKernel(MuonBatch batch) {
  const Group group = OwnGroup(batch.room.gram);
  const int64_t first = int64_t{group.row} * batch.room.gram.cols + group.col;
  Bf16* gram = InOwnRoom<Bf16>(batch.room.gram.data, batch.stride) + first;
  Floats values = Load(gram, group.count);
  const Floats square =
      Load(InOwnRoom<float>(batch.room.square.data, batch.stride) + first, group.count);
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    values.at[i] = (group.col + i == group.row ? kNewtonSchulzA : 0.0F) +
                   kNewtonSchulzB * values.at[i] + kNewtonSchulzC * square.at[i];
  }
  Store(gram, group.count, values);
}

__global__ void __launch_bounds__(kBlock) MuonApplyKernel(MuonBatch batch) {
  if (batch.scalars->skip != 0) return;
  const MuonMatrix matrix = batch.matrices[blockIdx.z];
  const float rate = batch.scalars->lr * matrix.lr_scale;
  const Bf16* x = InOwnRoom<Bf16>(batch.room.x.data, batch.stride);
  OverRun(batch.size, [&](int64_t first, int count) {
    const Floats update = Load(x + first, count);
    Floats weights = Load(matrix.weights + first, count);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      weights.at[i] = (1 - rate * batch.weight_decay) * weights.at[i] -
                      rate * batch.update_scale * update.at[i];
    }
    Store(matrix.weights + first, count, weights);
    if (matrix.bf16_weights != nullptr)
      Store(static_cast<Bf16*>(matrix.bf16_weights) + first, count, weights);
  });
}

// A block computes a square tile of a product, and each of its threads a square patch of that.
constexpr int kMuonTile = 64;
constexpr int kMuonPatch = 4;
constexpr int kMuonTerms = 32;  // Of each sum, between two barriers.
constexpr int kMuonPitch = kMuonTile + 4;
constexpr size_t kMuonSharedBytes = sizeof(float) * 2 * kMuonTerms * kMuonPitch;
static_assert(kMuonTile * kMuonTerms == kBlock * kGroup);

struct BatchedProduct : Product {
  int64_t stride;
};

// Brings a factor's next terms into shared memory, with a row for each term. Each thread moves one
// group, along whichever way the factor is stored.
__device__ __forceinline__ void StageFactor(Tensor factor, bool row_is_term, int64_t stride,
                                            int first, int first_term, float* staged) {
  factor.data = InOwnRoom<std::byte>(factor.data, stride);
  const int groups = (row_is_term ? kMuonTile : kMuonTerms) / kGroup;
  const int row = Thread() / groups;
  const int col = Thread() % groups * kGroup;
  const Floats values =
      Load<Bf16>(factor, row_is_term ? GroupAt(factor, first_term + row, first + col)
                                     : GroupAt(factor, first + row, first_term + col));
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    staged[row_is_term ? row * kMuonPitch + col + i : (col + i) * kMuonPitch + row] = values.at[i];
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlock) MuonProductKernel(BatchedProduct product) {
  float* left = SharedMemory<float>();
  float* right = left + kMuonTerms * kMuonPitch;
  const int tile_row = static_cast<int>(blockIdx.y) * kMuonTile;
  const int tile_col = static_cast<int>(blockIdx.x) * kMuonTile;
  const int row = Thread() / (kMuonTile / kMuonPatch) * kMuonPatch;
  const int col = Thread() % (kMuonTile / kMuonPatch) * kMuonPatch;
  const int terms = product.transpose_left ? product.left.rows : product.left.cols;
  Floats sums[kMuonPatch] = {};
  for (int first = 0; first < terms; first += kMuonTerms) {
    StageFactor(product.left, product.transpose_left, product.stride, tile_row, first, left);
    StageFactor(product.right, !product.transpose_right, product.stride, tile_col, first, right);
    __syncthreads();
#pragma unroll 8
    for (int term = 0; term < kMuonTerms; ++term) {
#pragma unroll
      for (int i = 0; i < kMuonPatch; ++i) {
#pragma unroll
        for (int j = 0; j < kMuonPatch; ++j) {
          sums[i].at[j] += left[term * kMuonPitch + row + i] * right[term * kMuonPitch + col + j];
        }
      }
    }
    __syncthreads();
  }
  Tensor result = product.result;
  result.data = InOwnRoom<std::byte>(result.data, product.stride);
#pragma unroll
  for (int i = 0; i < kMuonPatch; ++i) {
    Group group = GroupAt(result, tile_row + row + i, tile_col + col);
    group.count = Min(group.count, kMuonPatch);
    Store<T>(result, group, sums[i]);
  }
}

void UpdateBatch(const Queue& queue, MuonBatch batch, int count,
                 FunctionRef<void(const Product&)> multiply) {
  MuonRoom& room = batch.room;
  const Grid runs = {.blocks = Blocks(CeilDiv(batch.size, kMaxSegmentSize), 1, count),
                     .shared_bytes = kTeamSharedBytes};
  Launch(queue, MuonMomentumKernel, runs, batch);
  Launch(queue, MuonNormalizeKernel, runs, batch);
  const bool tall = room.x.rows > room.x.cols;
  for (int round = 0; round < kNewtonSchulzRounds; ++round) {
    multiply({room.x, tall, room.x, !tall, room.gram});
    multiply({.left = room.gram, .right = room.gram, .result = room.square});
    Launch(queue, MuonPolynomialKernel, {Blocks(GridOver(room.gram).blocks.x, 1, count)}, batch);
    multiply({.left = tall ? room.x : room.gram,
              .right = tall ? room.gram : room.x,
              .result = room.next});
    std::swap(room.x, room.next);
  }
  Launch(queue, MuonApplyKernel, runs, batch);
}

}  // namespace

void Muon(const Queue& queue, const MuonArgs& args, FunctionRef<void(const Product&)> multiply) {
  constexpr int64_t kMostInGrid = 65535;
  Arena arena(args.room);
  const MuonRoom room(arena, args.shape);
  const int64_t stride = arena.used();
  const bool small = args.shape.side() <= kMostBatchedSide;
  const int at_once =
      small ? static_cast<int>(std::min(std::ssize(args.room) / stride, kMostInGrid)) : 1;
  for (int first = 0; first < args.count; first += at_once) {
    const int count = std::min(at_once, args.count - first);
    const MuonBatch batch = {
        args.matrices + first,   args.scalars, room, stride, args.shape.size(), args.weight_decay,
        args.shape.UpdateScale()};
    UpdateBatch(queue, batch, count, [&](const Product& product) {
      if (!small) return multiply(product);
      const Tensor& result = product.result;
      Launch(queue, IsBf16(result) ? MuonProductKernel<Bf16> : MuonProductKernel<float>,
             {.blocks =
                  Blocks(CeilDiv(result.cols, kMuonTile), CeilDiv(result.rows, kMuonTile), count),
              .shared_bytes = kMuonSharedBytes},
             BatchedProduct{product, stride});
    });
  }
}

}  // namespace deeppipe::cuda
