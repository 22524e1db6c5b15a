#include "runtime/cpu/gemm/gemm.h"

#include <algorithm>

#include "runtime/arena.h"
#include "runtime/cpu/kernels.h"

namespace deeppipe::cpu {
namespace {

// A thread computes a piece of c of at most this size at a time.
constexpr int kPieceRows = 256;
constexpr int kPieceCols = 512;
// Our kernel packs b for each piece, which a piece much smaller than this would not repay.
constexpr int kLeastPieceSide = 64;

struct Scratch {
  explicit Scratch(Arena& arena)
      : packing(arena),
        sums(arena.Take<float>(int64_t{kPieceRows} * kPieceCols)),
        onednn(arena.TakeBytes(OneDnn::kScratchBytes)) {}

  PackingSpace packing;
  float* sums;
  std::byte* onednn;
};

// The division of c into pieces.
struct Grid {
  Tensor c;
  int rows = kPieceRows;
  int cols = kPieceCols;

  int down() const { return static_cast<int>(CeilDiv(c.rows, rows)); }
  int pieces() const { return down() * static_cast<int>(CeilDiv(c.cols, cols)); }

  Product Piece(const Product& product, int index) const {
    const int row = index % down() * rows;
    const int col = index / down() * cols;
    return product.Rows(row, std::min(rows, c.rows - row)).Cols(col, std::min(cols, c.cols - col));
  }

  // Halves the longer side until each thread has a piece.
  void DivideAmong(int threads) {
    while (pieces() < threads) {
      int& side = std::min(cols, c.cols) > std::min(rows, c.rows) ? cols : rows;
      if (side <= kLeastPieceSide) return;
      side /= 2;
    }
  }
};

}  // namespace

Gemm::Gemm(ThreadPool& pool, Isa isa, GemmProvider provider)
    : pool_(pool), isa_(isa), provider_(provider), threads_(pool.threads()) {}

int64_t Gemm::ScratchBytes() {
  Arena counter;
  const Scratch scratch(counter);
  return counter.used();
}

// A thread that fetches a line may not be the one to read it, but it brings it nearer than memory.
void Gemm::Prefetch(std::span<const MemoryRange> ranges) {
  for (size_t thread = 0; thread < threads_.size(); ++thread) {
    threads_[thread].lookahead.Set(ranges, thread, threads_.size());
  }
}

void Gemm::Linear(const LinearArgs& args) {
  Run({.a = {args.x},
       .b = {.stored = args.weight, .transposed = true},
       .c = args.y,
       .bias = args.bias,
       .activation = args.activation,
       .pre_activation = args.pre_activation});
}

void Gemm::LinearBackwardInput(const LinearBackwardInputArgs& args) {
  Run({.a = {args.dy},
       .b = {args.weight},
       .c = args.dx,
       .accumulate = args.accumulate,
       .activation = args.activation,
       .kept = args.activation == Activation::kNone ? Tensor() : args.kept});
  AddRows(args.dx, args.d_bias, pool_);
}

void Gemm::LinearBackwardWeight(const LinearBackwardWeightArgs& args) {
  if (args.dy.rows == 0) return;
  Run({.a = {.stored = args.dy, .transposed = true},
       .b = {args.x},
       .c = args.d_weight,
       .accumulate = true});
}

bool Gemm::PrefersOneDnn(const Product& product) const {
  if (provider_ != GemmProvider::kByShape) return provider_ == GemmProvider::kOneDnn;
  // With the same instructions, ours are faster on narrow bf16 products and level elsewhere.
  if (product.a.stored.dtype == DType::kBf16) return isa_ == Isa::kAmx;
  return isa_ == Isa::kBaseline;
}

void Gemm::Run(const Product& product) {
  const bool onednn = PrefersOneDnn(product);
  // oneDNN's order of summation depends on a piece's shape, so there the thread count has no say.
  Grid grid = {product.c};
  if (!onednn && pool_.threads() == 1 && IsFusable(product)) {
    grid = {product.c, std::max(product.c.rows, 1), product.c.cols};
  }
  if (!onednn) grid.DivideAmong(pool_.threads());
  pool_.Run(grid.pieces(), product.c.size() * product.a.cols() / 32, [&](const Share& share) {
    for (int i = share.first; i < share.last; ++i) RunPiece(grid.Piece(product, i), onednn, share);
  });
}

void Gemm::RunPiece(const Product& piece, bool onednn, const Share& share) {
  Arena arena(share.scratch);
  const Scratch scratch(arena);
  PerThread& thread = threads_[share.thread];
  const auto multiply = [&](const Product& product) {
    if (onednn && thread.onednn.Multiply(product, scratch.onednn)) return;
    Multiply(product, scratch.packing, thread.lookahead);
  };
  if (onednn ? piece.IsPlain() : IsFusable(piece)) {
    multiply(piece);
    return;
  }
  const Tensor sums = Tensor::Dense(scratch.sums, DType::kF32, piece.c.rows, piece.c.cols);
  multiply({.a = piece.a, .b = piece.b, .c = sums});
  Finish(piece, sums);
}

}  // namespace deeppipe::cpu
