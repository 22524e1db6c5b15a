#include "runtime/timed_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <utility>

#include "runtime/ceilings.h"

namespace deeppipe {
namespace {

constexpr int64_t kFloat = sizeof(float);

int64_t Bytes(std::initializer_list<Tensor> tensors) {
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor ? tensor.bytes() : 0;
  return bytes;
}

int64_t ProductFlops(const Tensor& activations, const Tensor& weight) {
  return 2 * weight.size() * activations.rows;
}

}  // namespace

TimedBackend::TimedBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {
  inner_->ReserveMarks(kOwnMarks);
  pending_.reserve(kMostPending);
}

void TimedBackend::Prepare(const Extents& extents) {
  precision_ = extents.precision;
  inner_->Prepare(extents);
}

void TimedBackend::Reset() {
  pending_.clear();
  totals_.clear();
}

std::string TimedBackend::Report() {
  CollectPending();
  std::ranges::sort(totals_, std::greater(), &Total::seconds);
  double seconds = 0;
  for (const Total& total : totals_) seconds += total.seconds;
  const double most_flops = MeasureFlops(*inner_, precision_);
  const double most_bytes = MeasureBandwidth();
  std::string table = fmt::format("{:<22}{:>10}{:>10}{:>8}{:>10}{:>20}\n", "Operation", "Calls",
                                  "Seconds", "Share", "Rate", "Of ceiling");
  for (const Total& total : totals_) {
    const bool product = total.flops > 0;
    const double rate = (product ? total.flops : total.bytes) / std::max(total.seconds, 1e-9);
    table +=
        fmt::format("{:<22}{:>10}{:>10.3f}{:>7.1f}%{:>10.1f} {:<8}{:>10.0f}%\n", total.name,
                    total.calls, total.seconds, 100 * total.seconds / seconds, rate / 1e9,
                    product ? "GFLOP/s" : "GB/s", 100 * rate / (product ? most_flops : most_bytes));
  }
  return table + fmt::format(
                     "{:.3f} s in all on {}. Its ceilings: {:.1f} GFLOP/s on a large product, and "
                     "{:.1f} GB/s from memory, which data in cache can pass.\n",
                     seconds, Describe(), most_flops / 1e9, most_bytes / 1e9);
}

void TimedBackend::Time(std::string_view name, Cost cost, FunctionRef<void()> operation) {
  auto total = std::ranges::find(totals_, name, &Total::name);
  if (total == totals_.end()) total = totals_.insert(total, {.name = name});
  ++total->calls;
  total->flops += static_cast<double>(cost.flops);
  total->bytes += static_cast<double>(cost.bytes);
  const int mark = 2 * static_cast<int>(pending_.size());
  pending_.push_back(total - totals_.begin());
  inner_->Mark(mark);
  operation();
  inner_->Mark(mark + 1);
  if (pending_.size() == kMostPending) CollectPending();
}

void TimedBackend::CollectPending() {
  inner_->Synchronize();
  for (int i = 0; i < std::ssize(pending_); ++i) {
    totals_[pending_[i]].seconds += inner_->SecondsBetween(2 * i, 2 * i + 1);
  }
  pending_.clear();
}

double TimedBackend::MeasureBandwidth() {
  constexpr int64_t kCount = 32 << 20;
  const Buffer memory = Allocate(2 * kCount * kFloat, "the ceiling's vectors");
  inner_->Fill(memory.data(), 0, memory.size());
  auto* sum = memory.As<float>();
  return 3.0 * kCount * kFloat /
         BestSeconds(*inner_, [&] { inner_->Add(sum, sum + kCount, kCount); });
}

template <typename T>
std::vector<T> TimedBackend::Fetch(const T* from, int count) {
  std::vector<T> host(count);
  inner_->Download(host.data(), from, count * int64_t{sizeof(T)});
  inner_->Synchronize();
  return host;
}

int64_t TimedBackend::Elements(const Segment* segments, int count) {
  int64_t elements = 0;
  for (const Segment& segment : Fetch(segments, count)) elements += segment.size;
  return elements;
}

// Attention has two products forward, and five backward. This is 0 unless the sequences are long.
int64_t TimedBackend::FlopsPerProduct(const AttentionArgs& args) {
  if (!args.long_sequences) return 0;
  int64_t pairs = 0;
  const int sequences = Fetch(args.batch, 1)[0].sequences;
  const std::vector<RowSpan> queries = Fetch(args.queries, sequences);
  const std::vector<RowSpan> keys = Fetch(args.keys, sequences);
  for (int i = 0; i < sequences; ++i) {
    const int64_t length = queries[i].length;
    pairs += length * keys[i].length - (args.causal ? length * (length - 1) / 2 : 0);
  }
  return 2 * pairs * args.q.cols;
}

void TimedBackend::Copy(void* to, const void* from, int64_t bytes) {
  Time("Copy", {.bytes = 2 * bytes}, [&] { inner_->Copy(to, from, bytes); });
}

void TimedBackend::Fill(void* to, uint8_t byte, int64_t bytes) {
  Time("Fill", {.bytes = bytes}, [&] { inner_->Fill(to, byte, bytes); });
}

void TimedBackend::Linear(const LinearArgs& args) {
  Time("Linear", {.flops = ProductFlops(args.x, args.weight)}, [&] { inner_->Linear(args); });
}

void TimedBackend::LinearBackwardInput(const LinearBackwardInputArgs& args) {
  Time("LinearBackwardInput", {.flops = ProductFlops(args.dy, args.weight)},
       [&] { inner_->LinearBackwardInput(args); });
}

void TimedBackend::LinearBackwardWeight(const LinearBackwardWeightArgs& args) {
  Time("LinearBackwardWeight", {.flops = ProductFlops(args.dy, args.d_weight)},
       [&] { inner_->LinearBackwardWeight(args); });
}

void TimedBackend::Attention(const AttentionArgs& args) {
  Time("Attention", {2 * FlopsPerProduct(args), Bytes({args.q, args.k, args.v, args.out})},
       [&] { inner_->Attention(args); });
}

void TimedBackend::AttentionBackward(const AttentionBackwardArgs& args) {
  const int64_t bytes = Bytes({args.d_out}) + 2 * Bytes({args.dq, args.dk, args.dv});
  Time("AttentionBackward", {5 * FlopsPerProduct(args.forward), bytes},
       [&] { inner_->AttentionBackward(args); });
}

void TimedBackend::JoinKeys(const JoinKeysArgs& args) {
  const int earlier =
      args.kept ? Fetch(args.batch, 1)[0].first_row - Fetch(args.keys, 1)[0].first : 0;
  Time("JoinKeys", {.bytes = 2 * args.joined.Rows(0, earlier + args.own.rows).bytes()},
       [&] { inner_->JoinKeys(args); });
}

void TimedBackend::Rotate(const RotateArgs& args) {
  Time("Rotate", {.bytes = Bytes({args.from, args.to})}, [&] { inner_->Rotate(args); });
}

void TimedBackend::SwiGlu(const SwiGluArgs& args) {
  Time("SwiGlu", {.bytes = Bytes({args.projected, args.out, args.d_out, args.d_projected})},
       [&] { inner_->SwiGlu(args); });
}

void TimedBackend::AddNorm(const AddNormArgs& args) {
  const int64_t bytes =
      Bytes({args.residual, args.branch, args.sum, args.out, args.operand, args.normalized});
  Time("AddNorm", {.bytes = bytes}, [&] { inner_->AddNorm(args); });
}

void TimedBackend::AddNormBackward(const AddNormBackwardArgs& args) {
  const int64_t bytes =
      Bytes({args.d_out, args.d_sum, args.branch, args.normalized, args.d_residual, args.d_branch});
  Time("AddNormBackward", {.bytes = bytes}, [&] { inner_->AddNormBackward(args); });
}

void TimedBackend::ApplyGain(const ApplyGainArgs& args) {
  Time("ApplyGain", {.bytes = Bytes({args.normalized, args.out})},
       [&] { inner_->ApplyGain(args); });
}

void TimedBackend::ReadStreams(const ReadStreamsArgs& args) {
  const int64_t bytes = Bytes({args.streams, args.out});
  Time("ReadStreams", {.bytes = bytes}, [&] { inner_->ReadStreams(args); });
}

void TimedBackend::WriteStreams(const WriteStreamsArgs& args) {
  const int64_t bytes = Bytes({args.branch, args.streams, args.streams, args.operand});
  Time("WriteStreams", {.bytes = bytes}, [&] { inner_->WriteStreams(args); });
}

void TimedBackend::WriteStreamsBackward(const WriteStreamsBackwardArgs& args) {
  const int64_t bytes = Bytes({args.branch, args.d_streams, args.d_branch}) +
                        (args.gates.mixes() ? Bytes({args.kept, args.d_streams}) : 0);
  Time("WriteStreamsBackward", {.bytes = bytes}, [&] { inner_->WriteStreamsBackward(args); });
}

void TimedBackend::ReadStreamsBackward(const ReadStreamsBackwardArgs& args) {
  const int64_t bytes = Bytes({args.kept, args.d_out, args.d_streams, args.d_streams});
  Time("ReadStreamsBackward", {.bytes = bytes}, [&] { inner_->ReadStreamsBackward(args); });
}

void TimedBackend::MixSources(const MixSourcesArgs& args) {
  const int64_t bytes = (args.count + 1) * args.out.bytes() + Bytes({args.last});
  Time("MixSources", {.bytes = bytes}, [&] { inner_->MixSources(args); });
}

void TimedBackend::MixSourcesBackward(const MixSourcesBackwardArgs& args) {
  const int64_t bytes = (3 * args.forward.count + 1) * args.d_out.bytes() +
                        Bytes({args.d_query_rows, args.d_gain_rows});
  Time("MixSourcesBackward", {.bytes = bytes}, [&] { inner_->MixSourcesBackward(args); });
}

void TimedBackend::Embed(const EmbedArgs& args) {
  Time("Embed", {.bytes = 3 * args.out.bytes()}, [&] { inner_->Embed(args); });
}

void TimedBackend::EmbedBackward(const EmbedBackwardArgs& args) {
  Time("EmbedBackward", {.bytes = 3 * args.d_out.bytes()}, [&] { inner_->EmbedBackward(args); });
}

void TimedBackend::Exponentiate(const ExponentiateArgs& args) {
  Time("Exponentiate", {.bytes = Bytes({args.logits, args.exponentials})},
       [&] { inner_->Exponentiate(args); });
}

void TimedBackend::CrossEntropy(const CrossEntropyArgs& args) {
  Time("CrossEntropy", {.bytes = 2 * Bytes({args.d_logits})}, [&] { inner_->CrossEntropy(args); });
}

void TimedBackend::SumSquares(const SumSquaresArgs& args) {
  Time("SumSquares", {.bytes = Elements(args.segments, args.count) * kFloat},
       [&] { inner_->SumSquares(args); });
}

void TimedBackend::AdamW(const AdamWArgs& args) {
  // Four arrays are read and written.
  const int64_t each = 8 * kFloat + (args.bf16_weights != nullptr ? SizeOf(DType::kBf16) : 0);
  Time("AdamW", {.bytes = Elements(args.segments, args.count) * each},
       [&] { inner_->AdamW(args); });
}

void TimedBackend::Muon(const MuonArgs& args) {
  Time("Muon", {.flops = std::llround(args.count * args.shape.Flops())},
       [&] { inner_->Muon(args); });
}

void TimedBackend::AddRows(const Tensor& operand, const Tensor& d_bias) {
  Time("AddRows", {.bytes = operand.bytes()}, [&] { inner_->AddRows(operand, d_bias); });
}

void TimedBackend::Convert(const Tensor& to, const Tensor& from) {
  Time("Convert", {.bytes = Bytes({to, from})}, [&] { inner_->Convert(to, from); });
}

void TimedBackend::Add(float* sum, const float* addend, int64_t count) {
  Time("Add", {.bytes = 3 * count * kFloat}, [&] { inner_->Add(sum, addend, count); });
}

}  // namespace deeppipe
