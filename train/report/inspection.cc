#include "train/report/inspection.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "model/pass/observer.h"
#include "runtime/bf16.h"

namespace deeppipe {
namespace {

// A dense fp32 copy.
std::vector<float> Fetch(Backend& backend, const Tensor& tensor) {
  const int64_t elements = int64_t{tensor.rows - 1} * tensor.stride + tensor.cols;
  std::vector<std::byte> bytes(elements * SizeOf(tensor.dtype));
  backend.Download(bytes.data(), tensor.data, std::ssize(bytes));
  backend.Synchronize();
  Tensor host = tensor;
  host.data = bytes.data();
  std::vector<float> values(tensor.size());
  for (int64_t row = 0; row < host.rows; ++row) {
    float* to = &values[row * host.cols];
    if (host.dtype == DType::kF32) {
      std::copy_n(host.Row<float>(row), host.cols, to);
    } else {
      std::transform(host.Row<Bf16>(row), host.Row<Bf16>(row) + host.cols, to, ToFloat);
    }
  }
  return values;
}

double Entropy(std::span<const double> scores) {
  const double largest = std::ranges::max(scores);
  double sum = 0;
  double weighted = 0;
  for (const double score : scores) {
    const double weight = std::exp(score - largest);
    sum += weight;
    weighted += weight * (score - largest);
  }
  return std::log(sum) - weighted / sum;
}

// Runs one window of a plan, and takes notes. The others' messages carry nothing of use.
class Watcher final : public FeedRunner, public Observer {
 public:
  struct Subject {
    const ModelSpec& spec;
    const Feed& feed;
    int microbatch = 0;
  };
  Watcher(RankContext rank, Stages& stages, const Subject& subject, Inspection& notes)
      : FeedRunner(stages, {subject.feed, Mode::kEvaluate, this}),
        rank_(rank),
        subject_(subject),
        notes_(notes) {}

  void Run(const Work& work) override {
    if (rank_.place.replica.Global(work.microbatch / subject_.spec.window_slices) !=
        subject_.microbatch)
      return;
    batch_ = subject_.feed.batch(work.microbatch);
    FeedRunner::Run(work);
  }

  void AtNorm(LayerId layer, const Tensor& inverse_deviation) override {
    const std::vector<float> inverses = FetchUsed(inverse_deviation, layer.stack);
    const auto count = static_cast<double>(inverses.size());
    for (const float inverse : inverses)
      notes_.norm_input[NumberOf(layer)] += 1 / (inverse * count);
    ++notes_.norms[NumberOf(layer)];
  }

  void AtAttention(LayerId layer, Stack key_stack, const AttentionArgs& args) override {
    double& mean =
        (key_stack == layer.stack ? notes_.self_entropy : notes_.cross_entropy)[NumberOf(layer)];
    const double rows = UsedRows(layer.stack);
    mean = std::lerp(mean, MeanEntropy(args, layer.stack, key_stack),
                     rows / (batch_.header->first_row + rows));
  }

  void AfterSublayer(LayerId layer, const Tensor& stream) override {
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!std::ranges::all_of(FetchUsed(stream, layer.stack), is_finite)) {
      notes_.not_finite[NumberOf(layer)] = 1;
    }
  }

  void AtHead(const Tensor& output) override {
    const std::vector<float> rows = FetchUsed(output, subject_.spec.last_stack());
    notes_.output.insert(notes_.output.end(), rows.begin(), rows.end());
  }

 private:
  int NumberOf(LayerId layer) const { return layer.Number(subject_.spec.depth); }

  int UsedRows(Stack stack) const {
    const RowSpan last = batch_.side(stack).sentences[batch_.header->sequences - 1];
    return last.first + last.length;
  }

  std::vector<float> FetchUsed(const Tensor& tensor, Stack stack) const {
    return Fetch(rank_.backend, tensor.Rows(0, UsedRows(stack)));
  }

  double MeanEntropy(const AttentionArgs& args, Stack of_queries, Stack of_keys) const {
    const std::vector<float> q = FetchUsed(args.q, of_queries);
    const std::vector<float> k =
        Fetch(rank_.backend, args.k.Rows(0, batch_.header->first_row + UsedRows(of_keys)));
    const int64_t hidden = args.q.cols;
    const int64_t width = args.head_width();
    double sum = 0;
    std::vector<double> scores;
    for (int i = 0; i < batch_.header->sequences; ++i) {
      const RowSpan queries = batch_.side(of_queries).sentences[i];
      const RowSpan keys = args.sliced ? batch_.keys[i] : batch_.side(of_keys).sentences[i];
      for (int64_t at = 0; at < queries.length * hidden; at += width) {
        const float* query = &q[queries.first * hidden + at];
        scores.resize(args.causal ? at / hidden + 1 + keys.length - queries.length : keys.length);
        for (int64_t key = 0; key < std::ssize(scores); ++key) {
          const float* other =
              &k[(keys.first + key) * args.k.cols + at % hidden / width / args.group() * width];
          scores[key] = std::inner_product(query, query + width, other, 0.0F) / std::sqrt(width);
        }
        sum += Entropy(scores);
      }
    }
    return sum * static_cast<double>(width) / static_cast<double>(q.size());
  }

  RankContext rank_;
  Subject subject_;
  Inspection& notes_;
  Batch batch_;  // The host's copy.
};

}  // namespace

Inspector::Inspector(Engine& engine)
    : rank_(engine.rank()),
      spec_(engine.spec()),
      stages_(engine.stages()),
      executor_(engine.MakeExecutor(engine.forward_plan())) {}

Inspection Inspector::Run(const Feed& feed, int microbatch) {
  constexpr std::string_view kWhat = "the layers to be inspected";
  const std::vector<double> zeros(spec_.depth.total());
  Inspection notes = {zeros, zeros, zeros, zeros, zeros};
  Watcher watcher(rank_, stages_, {spec_, feed, microbatch}, notes);
  executor_->Run(watcher, feed.present());
  rank_.transport.Finish();

  World& world = rank_.world;
  for (std::vector<double>* by_layer : {&notes.norm_input, &notes.norms, &notes.self_entropy,
                                        &notes.cross_entropy, &notes.not_finite}) {
    world.Merge(*by_layer, kWhat);
  }
  for (size_t layer = 0; layer < zeros.size(); ++layer) {
    notes.norm_input[layer] /= std::max(1.0, notes.norms[layer]);
  }
  const std::string own(reinterpret_cast<const char*>(notes.output.data()),
                        notes.output.size() * sizeof(float));
  const std::string output =
      world.Broadcast(own, kWhat, world.FirstRank(!own.empty(), kWhat).value_or(0));
  notes.output.resize(output.size() / sizeof(float));
  std::memcpy(notes.output.data(), output.data(), output.size());
  return notes;
}

}  // namespace deeppipe
