// Times the CPU's hot operations on one thread, with their data in cache.
//
//   build/tools/microbench [--bf16] [HIDDEN FFN HEADS]

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <random>
#include <string_view>
#include <vector>

#include "runtime/cpu/cpu.h"

namespace deeppipe {
namespace {

constexpr int kRows = 256;
constexpr int kVocabulary = 8000;
constexpr DType kF32 = DType::kF32;

// The best of many short trials, which other work on the machine disturbs least.
double Seconds(FunctionRef<void()> operation) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point end = Clock::now() + std::chrono::milliseconds(40);
  double best = 1e9;
  for (int trial = 0; trial < 4 || Clock::now() < end; ++trial) {
    const Clock::time_point start = Clock::now();
    operation();
    best = std::min(best, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

class Bench {
 public:
  Bench(const Extents& extents, int ffn) : extents_(extents), ffn_(ffn) {
    own_->Prepare(extents);
    onednn_->Prepare(extents);
    // Sentences of 8 to 23 tokens.
    for (int row = 0, length = 8; row + length <= kRows; length = 8 + (length + 5) % 16) {
      spans_.push_back({row, length});
      row += length;
    }
    header_.sequences = static_cast<int>(spans_.size());
  }

  void Run() {
    const int hidden = extents_.hidden;
    fmt::print("\n{}/{}/{} on {}, {} rows\n", hidden, ffn_, extents_.heads, own_->Describe(),
               kRows);
    fmt::print("{:<24}{:>14}{:>14}{:>14}\n", "GFLOP/s, ours / oneDNN", "forward", "input",
               "weight");
    Products(hidden, hidden);
    Products(hidden, 3 * hidden);
    Products(hidden, ffn_);
    Products(ffn_, hidden);
    Products(hidden, kVocabulary);
    fmt::print("{:<24}{:>14}{:>14}\n", "microseconds", "forward", "backward");
    Attention(false);
    Attention(true);
    AddNorm(0);
    AddNorm(0.1);
    CrossEntropy();
  }

 private:
  Tensor Random(DType dtype, int rows, int cols) {
    std::vector<float> values(static_cast<size_t>(rows) * cols);
    std::ranges::generate(values,
                          [&] { return std::uniform_real_distribution<float>(-1, 1)(random_); });
    buffers_.push_back(own_->Allocate(std::ssize(values) * SizeOf(dtype), "a tensor"));
    const Tensor tensor = Tensor::Dense(buffers_.back().data(), dtype, rows, cols);
    own_->Convert(tensor, Tensor::Dense(values.data(), kF32, rows, cols));
    return tensor;
  }
  Tensor Operand(int rows, int cols) { return Random(extents_.precision, rows, cols); }

  void Products(int in, int out) {
    const Tensor x = Operand(kRows, in);
    const Tensor y = Operand(kRows, out);
    const Tensor weight = Operand(out, in);
    const LinearArgs forward = {.x = x, .weight = weight, .bias = Operand(1, out), .y = y};
    const LinearBackwardInputArgs input = {
        .dy = y, .weight = weight, .dx = Random(kF32, kRows, in), .accumulate = true};
    const LinearBackwardWeightArgs weights = {x, y, Random(kF32, out, in)};
    const auto both = [&](FunctionRef<void(Backend&)> product) {
      const double gigaflops = 2e-9 * kRows * in * out;
      return fmt::format("{:.0f} / {:.0f}", gigaflops / Seconds([&] { product(*own_); }),
                         gigaflops / Seconds([&] { product(*onednn_); }));
    };
    fmt::print("  {:<22}{:>14}{:>14}{:>14}\n", fmt::format("{} to {}", in, out),
               both([&](Backend& backend) { backend.Linear(forward); }),
               both([&](Backend& backend) { backend.LinearBackwardInput(input); }),
               both([&](Backend& backend) { backend.LinearBackwardWeight(weights); }));
  }

  static void Print(std::string_view name, double forward, double backward) {
    fmt::print("  {:<22}{:>14.1f}{:>14.1f}\n", name, forward * 1e6, backward * 1e6);
  }

  void Attention(bool causal) {
    const int hidden = extents_.hidden;
    const Tensor qkv = Operand(kRows, 3 * hidden);
    const Tensor d_qkv = Operand(kRows, 3 * hidden);
    const AttentionArgs forward = {.batch = &header_,
                                   .queries = spans_.data(),
                                   .keys = spans_.data(),
                                   .heads = extents_.heads,
                                   .causal = causal,
                                   .q = qkv.Cols(0, hidden),
                                   .k = qkv.Cols(hidden, hidden),
                                   .v = qkv.Cols(2 * hidden, hidden),
                                   .out = Operand(kRows, hidden),
                                   .log_sum = Random(kF32, kRows, extents_.heads)};
    const AttentionBackwardArgs backward = {forward, Operand(kRows, hidden), d_qkv.Cols(0, hidden),
                                            d_qkv.Cols(hidden, hidden),
                                            d_qkv.Cols(2 * hidden, hidden)};
    const double seconds = Seconds([&] { own_->Attention(forward); });
    Print(causal ? "causal attention" : "attention", seconds,
          Seconds([&] { own_->AttentionBackward(backward); }));
  }

  void AddNorm(double rate) {
    const int hidden = extents_.hidden;
    const AddNormArgs forward = {.residual = Random(kF32, kRows, hidden),
                                 .branch = Operand(kRows, hidden),
                                 .dropout = Dropout::WithRate(rate, &header_, 0),
                                 .gain = Random(kF32, 1, hidden),
                                 .bias = Random(kF32, 1, hidden),
                                 .out = Random(kF32, kRows, hidden),
                                 .normalized = Operand(kRows, hidden),
                                 .inverse_deviation = Random(kF32, kRows, 1)};
    const AddNormBackwardArgs backward = {.d_out = forward.residual,
                                          .dropout = forward.dropout,
                                          .gain = forward.gain,
                                          .normalized = forward.normalized,
                                          .inverse_deviation = forward.inverse_deviation,
                                          .d_residual = forward.out,
                                          .d_branch = forward.branch,
                                          .d_gain = Random(kF32, 1, hidden),
                                          .d_bias = Random(kF32, 1, hidden)};
    const double seconds = Seconds([&] { own_->AddNorm(forward); });
    Print(fmt::format("add-norm, dropout {}", rate), seconds,
          Seconds([&] { own_->AddNormBackward(backward); }));
  }

  void CrossEntropy() {
    const std::vector<int32_t> targets(kRows);
    const ExponentiateArgs forward = {targets.data(),
                                      0,
                                      Random(kF32, kRows, kVocabulary),
                                      Random(kF32, kRows, kLogitSumsWidth),
                                      Operand(kRows, kVocabulary),
                                      Random(kF32, kRows, 1)};
    const CrossEntropyArgs backward = {&header_,
                                       targets.data(),
                                       0.1F,
                                       kVocabulary,
                                       forward.sums,
                                       Random(kF32, kRows, 2),
                                       forward.exponentials,
                                       forward.shifts};
    const double seconds = Seconds([&] { own_->Exponentiate(forward); });
    Print("cross-entropy", seconds, Seconds([&] { own_->CrossEntropy(backward); }));
  }

  Extents extents_;
  int ffn_;
  std::unique_ptr<Backend> own_ = MakeCpuBackend(1, GemmProvider::kOwnKernel);
  std::unique_ptr<Backend> onednn_ = MakeCpuBackend(1, GemmProvider::kOneDnn);
  std::vector<Buffer> buffers_;
  BatchHeader header_ = {.loss_scale = 1};
  std::vector<RowSpan> spans_;
  std::minstd_rand random_{1};  // NOLINT(cert-msc*)
};

int Main(std::vector<const char*> words) {
  const bool bf16 = std::erase(words, std::string_view("--bf16")) > 0;
  const auto run = [&](int hidden, int ffn, int heads) {
    Bench(
        {bf16 ? DType::kBf16 : kF32, kRows, hidden, std::max(3 * hidden, ffn), heads, kVocabulary},
        ffn)
        .Run();
  };
  if (words.empty()) {
    run(64, 128, 2);
    run(128, 512, 4);
    run(512, 2048, 8);
    return 0;
  }
  std::vector<int> sizes(words.size());
  std::ranges::transform(words, sizes.begin(), std::atoi);
  if (sizes.size() != 3 || std::ranges::min(sizes) < 1 || std::ranges::max(sizes) > 16384 ||
      sizes[0] % sizes[2] != 0) {
    fmt::print(stderr,
               "usage: microbench [--bf16] [HIDDEN FFN HEADS], with sizes from 1 to 16384 and "
               "HEADS dividing HIDDEN\n");
    return 2;
  }
  run(sizes[0], sizes[1], sizes[2]);
  return 0;
}

}  // namespace
}  // namespace deeppipe

int main(int argc, char** argv) { return deeppipe::Main({argv + 1, argv + argc}); }
