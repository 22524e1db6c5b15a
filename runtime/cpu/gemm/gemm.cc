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
constexpr int kLeastPieceSide = 32;
constexpr int kManyPieces = 6;

struct Scratch {
  explicit Scratch(Arena& arena)
      : packing(arena),
        sums(arena.Take<float>(int64_t{kPieceRows} * kPieceCols)),
        onednn(arena.TakeBytes(OneDnn::kScratchBytes)) {}

  PackingSpace packing;
  float* sums;
  std::byte* onednn;
};

// One side of c, in parts that are as equal as whole units can make them.
struct Side {
  Side(int length, int unit_length, int longest_part)
      : size(length), unit(unit_length), parts(static_cast<int>(CeilDiv(length, longest_part))) {}

  int Start(int part) const {
    return static_cast<int>(std::min<int64_t>(CeilDiv(size, unit) * part / parts * unit, size));
  }
  int Length(int part) const { return Start(part + 1) - Start(part); }
  int LengthWithOneMorePart() const { return size / (parts + 1); }

  int size;
  int unit;
  int parts;
};

// The division of c into pieces.
struct Grid {
  explicit Grid(const Tensor& c) : rows(c.rows, 16, kPieceRows), cols(c.cols, 32, kPieceCols) {}

  int pieces() const { return rows.parts * cols.parts; }

  // The pieces go in the order of the rows, by which every other operation divides its work.
  Product Piece(const Product& product, int index) const {
    const int down = index / cols.parts;
    const int across = index % cols.parts;
    return product.Rows(rows.Start(down), rows.Length(down))
        .Cols(cols.Start(across), cols.Length(across));
  }

  // Cuts the longer side again until the threads have equal numbers of pieces, or many each.
  void DivideAmong(int threads) {
    while (pieces() % threads != 0 && pieces() < kManyPieces * threads) {
      Side& side = cols.LengthWithOneMorePart() > rows.LengthWithOneMorePart() ? cols : rows;
      if (side.LengthWithOneMorePart() < kLeastPieceSide) return;
      ++side.parts;
    }
  }

  Side rows;
  Side cols;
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
  if (product.c.rows == 0) return;
  const bool onednn = PrefersOneDnn(product);
  // oneDNN's order of summation depends on a piece's shape, so there the thread count has no say.
  Grid grid(product.c);
  if (!onednn && pool_.threads() == 1 && IsFusable(product)) grid.rows.parts = grid.cols.parts = 1;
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
