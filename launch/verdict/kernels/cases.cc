#include "launch/verdict/kernels/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "runtime/cuda/sizes.h"

namespace deeppipe::verdict {
namespace {

constexpr DType kBf16 = DType::kBf16;
constexpr DType kF32 = DType::kF32;
constexpr double kDropoutRate = 0.1;

template <typename Args>
Operation Call(void (Backend::*operation)(const Args&), const Args& args) {
  return [=](Backend& backend) { (backend.*operation)(args); };
}

const BatchHeader* Header(Operands& memory, int sequences = 0) {
  return memory.Put<BatchHeader>(
      {{.dropout_key = {1, 2}, .sequences = sequences, .loss_scale = 1}});
}

struct Matrix {
  enum Place : uint8_t { kOpensBranch, kExpands, kContracts, kEndsAttention, kHead };

  const char* name;
  Place place;
  int rows;  // Of the activations.
  int in;
  int out;

  Operation Forward(Operands& memory) const {
    return Call(&Backend::Linear,
                {.x = memory.Input(kBf16, rows, in),
                 .weight = memory.Input(kBf16, out, in),
                 .bias = place == kHead ? Tensor() : memory.Input(kBf16, 1, out),
                 .activation = place == kExpands ? Activation::kRelu : Activation::kNone,
                 .y = memory.Output(place == kHead ? kF32 : kBf16, rows, out)});
  }

  Operation InputGradient(Operands& memory) const {
    LinearBackwardInputArgs args = {.dy = memory.Input(kBf16, rows, out),
                                    .weight = memory.Input(kBf16, out, in),
                                    .accumulate = place != kContracts && place != kEndsAttention};
    args.dx = args.accumulate ? memory.Updated(kF32, rows, in) : memory.Output(kBf16, rows, in);
    if (place == kContracts) {
      args.activation = Activation::kRelu;
      args.kept = memory.Input(kBf16, rows, in);
      args.d_bias = memory.Updated(kF32, 1, in);
    }
    return Call(&Backend::LinearBackwardInput, args);
  }

  Operation WeightGradient(Operands& memory) const {
    return Call(&Backend::LinearBackwardWeight, {.x = memory.Input(kBf16, rows, in),
                                                 .dy = memory.Input(kBf16, rows, out),
                                                 .d_weight = memory.Updated(kF32, out, in)});
  }
};

// Sentences of about 15 tokens, of which a few are longer than a tile or two.
std::vector<RowSpan> Sentences(int rows) {
  std::minstd_rand random(1);  // NOLINT(cert-msc*)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  std::vector<RowSpan> spans;
  for (int first = 0; first < rows; first += spans.back().length) {
    int length = 4 + below(9);
    length += below(9);
    length += below(4) == 0 ? below(14) : 0;
    spans.push_back({first, std::min(length, rows - first)});
  }
  return spans;
}

std::vector<RowSpan> Sequences(int rows, int length) {
  std::vector<RowSpan> spans;
  for (int first = 0; first < rows; first += length)
    spans.push_back({first, std::min(length, rows - first)});
  return spans;
}

Operation BindAttention(Operands& memory, const Shape& shape, bool causal, bool backward) {
  const int rows = shape.tokens;
  const int hidden = shape.hidden;
  const bool is_long = shape.sequence_tokens > 0;
  const std::vector<RowSpan> sentences =
      is_long ? Sequences(rows, shape.sequence_tokens) : Sentences(rows);
  std::vector<int32_t> windows(WindowsIn(rows));
  IndexWindows(sentences, rows, windows.data());
  const Tensor qkv = memory.Input(kBf16, rows, 3 * hidden);
  AttentionArgs args = {.batch = Header(memory, static_cast<int>(sentences.size())),
                        .queries = memory.Put(sentences),
                        .query_windows = memory.Put(windows),
                        .heads = shape.heads,
                        .causal = causal,
                        .long_sequences = is_long,
                        .q = qkv.Cols(0, hidden),
                        .k = qkv.Cols(hidden, hidden),
                        .v = qkv.Cols(2 * hidden, hidden),
                        .log_sum = memory.Output(kF32, rows, shape.heads)};
  args.keys = args.queries;
  args.key_windows = args.query_windows;
  if (!backward) {
    args.out = memory.Output(kBf16, rows, hidden);
    return Call(&Backend::Attention, args);
  }
  args.out = memory.Spare(kBf16, rows, hidden);
  memory.Compute(Call(&Backend::Attention, args));
  const Tensor d_qkv = memory.Output(kBf16, rows, 3 * hidden);
  const Tensor d_bias = is_long ? Tensor() : memory.Updated(kF32, 1, 3 * hidden);
  return Call(&Backend::AttentionBackward, {.forward = args,
                                            .d_out = memory.Input(kBf16, rows, hidden),
                                            .dq = d_qkv.Cols(0, hidden),
                                            .dk = d_qkv.Cols(hidden, hidden),
                                            .dv = d_qkv.Cols(2 * hidden, hidden),
                                            .spare = memory.Spare(kF32, rows, shape.heads),
                                            .dq_bias = d_bias.Cols(0, hidden),
                                            .dk_bias = d_bias.Cols(hidden, hidden),
                                            .dv_bias = d_bias.Cols(2 * hidden, hidden)});
}

Operation BindRotate(Operands& memory, const Shape& shape) {
  std::vector<int32_t> positions(shape.tokens);
  std::iota(positions.begin(), positions.end(), 0);
  return Call(&Backend::Rotate,
              {.positions = memory.Put(positions),
               .table = memory.Input(kF32, shape.tokens, shape.hidden / shape.heads),
               .from = memory.Input(kBf16, shape.tokens, 2 * shape.hidden),
               .to = memory.Output(kBf16, shape.tokens, 2 * shape.hidden)});
}

Operation BindSwiGlu(Operands& memory, const Shape& shape, bool backward) {
  const int rows = shape.tokens;
  return Call(&Backend::SwiGlu,
              {.projected = memory.Input(kBf16, rows, 2 * shape.ffn),
               .out = memory.Output(kBf16, rows, shape.ffn),
               .d_out = backward ? memory.Input(kBf16, rows, shape.ffn) : Tensor(),
               .d_projected = backward ? memory.Output(kBf16, rows, 2 * shape.ffn) : Tensor()});
}

Operation BindGain(Operands& memory, const Shape& shape) {
  return Call(&Backend::ApplyGain, {.normalized = memory.Input(kBf16, shape.tokens, shape.hidden),
                                    .gain = memory.Input(kF32, 1, shape.hidden),
                                    .out = memory.Output(kBf16, shape.tokens, shape.hidden)});
}

Operation BindNorm(Operands& memory, int rows, int hidden) {
  const Tensor stream = memory.Updated(kF32, rows, hidden);
  return Call(&Backend::AddNorm, {.residual = stream,
                                  .branch = memory.Input(kBf16, rows, hidden),
                                  .dropout = Dropout::WithRate(kDropoutRate, Header(memory), 0),
                                  .gain = memory.Input(kF32, 1, hidden),
                                  .bias = memory.Input(kF32, 1, hidden),
                                  .out = stream,
                                  .operand = memory.Output(kBf16, rows, hidden),
                                  .normalized = memory.Output(kBf16, rows, hidden),
                                  .inverse_deviation = memory.Output(kF32, rows, 1)});
}

Operation BindNormBackward(Operands& memory, int rows, int hidden) {
  const Tensor d_stream = memory.Updated(kF32, rows, hidden);
  return Call(&Backend::AddNormBackward,
              {.d_out = d_stream,
               .dropout = Dropout::WithRate(kDropoutRate, Header(memory), 0),
               .gain = memory.Input(kF32, 1, hidden),
               .normalized = memory.Input(kBf16, rows, hidden),
               .inverse_deviation = memory.Input(kF32, rows, 1, /*least=*/0.5F),
               .d_residual = d_stream,
               .d_branch = memory.Output(kBf16, rows, hidden),
               .d_gain = memory.Updated(kF32, 1, hidden),
               .d_bias = memory.Updated(kF32, 1, hidden),
               .d_branch_bias = memory.Updated(kF32, 1, hidden)});
}

// From the logits to their gradient.
Operation BindLoss(Operands& memory, int rows, int vocabulary) {
  const ExponentiateArgs first = {.targets = memory.Put(std::vector<int32_t>(rows, vocabulary / 2)),
                                  .logits = memory.Input(kF32, rows, vocabulary),
                                  .sums = memory.Output(kF32, rows, kLogitSumsWidth),
                                  .exponentials = memory.Output(kBf16, rows, vocabulary),
                                  .shifts = memory.Output(kF32, rows, 1)};
  const CrossEntropyArgs second = {.batch = Header(memory),
                                   .targets = first.targets,
                                   .smoothing = 0.1F,
                                   .vocabulary = vocabulary,
                                   .sums = first.sums,
                                   .losses = memory.Output(kF32, rows, 2),
                                   .d_logits = first.exponentials,
                                   .shifts = first.shifts};
  return [=](Backend& backend) {
    backend.Exponentiate(first);
    backend.CrossEntropy(second);
  };
}

Operation BindAdamW(Operands& memory, int size) {
  std::vector<Segment> segments;
  for (int first = 0; first < size; first += kMaxSegmentSize) {
    segments.push_back({first, std::min(kMaxSegmentSize, size - first), 1});
  }
  const auto state = [&](float least) { return memory.Updated(kF32, 1, size, least).Row<float>(); };
  const AdamScalars scalars = {.lr = 0.1F, .gradient_scale = 1, .correction1 = 1, .correction2 = 1};
  return Call(&Backend::AdamW, {.segments = memory.Put(segments),
                                .count = static_cast<int>(segments.size()),
                                .scalars = memory.Put<AdamScalars>({scalars}),
                                .beta1 = 0.9F,
                                .beta2 = 0.98F,
                                .epsilon = 1e-8F,
                                .weights = state(-1),
                                .gradients = state(-1),
                                .first_moments = state(-1),
                                .second_moments = state(0.5F),
                                .bf16_weights = memory.Output(kBf16, 1, size).data});
}

}  // namespace

Extents ExtentsOf(const Shape& shape) {
  return {.precision = kBf16,
          .rows = shape.tokens,
          .hidden = shape.hidden,
          .widest = std::max(3 * shape.hidden, shape.ffn),
          .heads = std::max(1, shape.heads / 2),  // For the widest that any case has.
          .logits = shape.vocabulary};
}

std::vector<Case> ProductCases(const Shape& shape) {
  const int rows = shape.tokens;
  const int hidden = shape.hidden;
  std::vector<Case> cases;
  for (const Matrix matrix :
       {Matrix{"qkv", Matrix::kOpensBranch, rows, hidden, 3 * hidden},
        {"cross kv", Matrix::kOpensBranch, rows, hidden, 2 * hidden},
        {"cross q", Matrix::kOpensBranch, rows, hidden, hidden},
        {"attention out", Matrix::kEndsAttention, rows, hidden, hidden},
        {"fc1", Matrix::kExpands, rows, hidden, shape.ffn},
        {"fc2", Matrix::kContracts, rows, shape.ffn, hidden},
        {"head", Matrix::kHead, cuda::LogitRows(ExtentsOf(shape)), hidden, shape.vocabulary}}) {
    const double flops = 2.0 * matrix.rows * matrix.in * matrix.out;
    for (const auto& [pass, bind] : {std::pair("F", &Matrix::Forward),
                                     {"B", &Matrix::InputGradient},
                                     {"W", &Matrix::WeightGradient}}) {
      cases.push_back(
          {fmt::format("{} {}", matrix.name, pass), flops, std::bind_front(bind, matrix)});
    }
  }
  return cases;
}

std::vector<Case> AttentionCases(const Shape& shape) {
  std::vector<Case> cases;
  for (const bool causal : {false, true}) {
    for (const bool backward : {false, true}) {
      cases.push_back(
          {.name = fmt::format("{}attention {}", causal ? "causal " : "", backward ? "B" : "F"),
           .bind = [=](Operands& memory) {
             return BindAttention(memory, shape, causal, backward);
           }});
    }
  }
  return cases;
}

std::vector<Case> LlamaCases(const Shape& shape) {
  std::vector<Case> cases = {
      {.name = "rotate", .bind = [=](Operands& memory) { return BindRotate(memory, shape); }},
      {.name = "gain", .bind = [=](Operands& memory) { return BindGain(memory, shape); }}};
  for (const bool backward : {false, true}) {
    const char* pass = backward ? "B" : "F";
    cases.push_back({.name = fmt::format("SwiGLU {}", pass), .bind = [=](Operands& memory) {
                       return BindSwiGlu(memory, shape, backward);
                     }});
    // Heads of 64 at the shorter length, and of 128 at the longer.
    for (const int length : kSequenceLengths) {
      Shape own = shape;
      own.sequence_tokens = std::min(length, shape.tokens);
      if (length != kSequenceLengths[0]) own.heads = std::max(1, shape.heads / 2);
      cases.push_back(
          {fmt::format("attention over {} with {} heads {}", length, own.heads, pass),
           (backward ? 5.0 : 2.0) * own.tokens * own.sequence_tokens * own.hidden,
           [=](Operands& memory) { return BindAttention(memory, own, true, backward); }});
    }
  }
  return cases;
}

std::vector<Case> NormCases(const Shape& shape) {
  return {{.name = "norm F",
           .bind = [=](Operands& memory) { return BindNorm(memory, shape.tokens, shape.hidden); }},
          {.name = "norm B", .bind = [=](Operands& memory) {
             return BindNormBackward(memory, shape.tokens, shape.hidden);
           }}};
}

std::vector<Case> UpdateCases(const Shape& shape) {
  const int rows = cuda::LogitRows(ExtentsOf(shape));
  // Enough segments to fill a GPU.
  const int parameters = 16 * shape.ffn * shape.hidden;
  return {
      {.name = "loss",
       .bind = [=](Operands& memory) { return BindLoss(memory, rows, shape.vocabulary); }},
      {.name = "AdamW", .bind = [=](Operands& memory) { return BindAdamW(memory, parameters); }}};
}

}  // namespace deeppipe::verdict
