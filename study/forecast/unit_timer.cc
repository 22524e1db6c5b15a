#include "study/forecast/unit_timer.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "engine/input.h"
#include "engine/planning/costs.h"
#include "engine/planning/model_chain.h"
#include "model/config.h"
#include "parallel/plan/lowering.h"
#include "parallel/schedule/schedules.h"

namespace deeppipe {
namespace {

using proto::Action;
using Clock = std::chrono::steady_clock;

constexpr int kWindows = 2;  // In a round: one takes BW, and the other B and W.

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// For a plan with one rank.
class NoTransport final : public Transport {
 public:
  explicit NoTransport(Backend& backend) : backend_(backend) {}
  void Reserve(int /*count*/) override {}
  void StartGroup(std::span<const Transfer> /*group*/) override {}
  void StartSum(int /*id*/, const AddInOrderArgs& /*sum*/) override {}
  void Await(int /*id*/) override {}
  void Poll() override {}
  void Finish() override { backend_.Synchronize(); }

 private:
  Backend& backend_;
};

// Each stack's first layer, which has the embedding; the rest of that stack; and the head.
std::vector<int> UnitsByKind(const ModelSpec& spec) {
  std::vector<int> units;
  for (const int layers : {spec.depth.encoder, spec.depth.decoder}) {
    if (layers > 0) units.push_back(1);
    if (layers > 1) units.push_back(layers - 1);
  }
  units.front() += spec.layer_units().first;
  units.push_back(spec.slices());
  return units;
}

// As in a pipeline, other work comes between a micro-batch's passes, and drives it out of cache.
proto::Plan TimedPlan(const ModelSpec& spec, bool recompute) {
  const Chain chain = ModelChain(spec, CostsOn(TypicalCluster(false), {spec}), {});
  const std::vector<int> units = UnitsByKind(spec);
  const int stages = static_cast<int>(units.size());
  const Pipeline pipeline = MakePipeline(chain, {}, {units, std::vector(stages, 0), recompute},
                                         (recompute ? 1 : kWindows) * spec.window_slices);
  if (recompute) return Lower(pipeline, SerialOrder(pipeline), "profile");
  Order order(1);
  const auto add = [&](Action::Kind kind, int microbatch) {
    for (int i = 0; i < stages; ++i) {
      order[0].push_back({kind, kind == Action::F ? i : stages - 1 - i, microbatch});
    }
  };
  for (int microbatch = 0; microbatch < pipeline.microbatches; ++microbatch)
    add(Action::F, microbatch);
  for (int turn = 0; turn < pipeline.microbatches; ++turn) {
    const bool split = turn >= spec.window_slices;
    add(split ? Action::B : Action::BW, pipeline.Mirror(turn));
    if (split) add(Action::W, pipeline.Mirror(turn));
  }
  return Lower(pipeline, order, "profile");
}

// A step adds up many readings, so it goes by their mean; but a rare stall is no part of a typical
// step.
double Typical(std::vector<double> readings) {
  if (readings.empty()) return 0;
  std::ranges::sort(readings);
  const double limit = 3 * readings[(readings.size() - 1) / 2];
  const auto end = std::ranges::upper_bound(readings, limit);
  return std::reduce(readings.begin(), end) / static_cast<double>(end - readings.begin());
}

template <typename Operation>
proto::PassSeconds Combine(const proto::PassSeconds& a, const proto::PassSeconds& b,
                           Operation operation) {
  proto::PassSeconds result;
  result.set_forward(operation(a.forward(), b.forward()));
  result.set_input_gradient(operation(a.input_gradient(), b.input_gradient()));
  result.set_weight_gradient(operation(a.weight_gradient(), b.weight_gradient()));
  result.set_backward(operation(a.backward(), b.backward()));
  result.set_recomputed(operation(a.recomputed(), b.recomputed()));
  return result;
}

}  // namespace

UnitTimer::UnitTimer(const proto::Config& config, const Examples& examples, Backend& backend)
    : spec_(SpecOf(config)),
      recomputes_(config.pipeline().recompute()),
      backend_(backend),
      transport_(std::make_unique<NoTransport>(backend)),
      plans_{TimedPlan(spec_, false), TimedPlan(spec_, true)},
      batcher_(MakeBatcher(
          examples,
          {spec_.window_rows(), std::clamp(BatchShapeOf(config.train()).microbatches, 2, 16)}, 1,
          {})),
      feed_(spec_, {.windows = kWindows}, backend) {
  backend.Prepare(ExtentsOf(spec_));
  stages_ = std::make_unique<Stages>(spec_, plans_[0], Stages::Options{}, backend, *transport_);
  stages_->weights().Initialise(config.train().seed());
  for (size_t mode = 0; mode < plans_.size(); ++mode) {
    executors_[mode] =
        std::make_unique<Executor>(plans_[mode], ExecutorOptions{}, backend, *transport_);
  }

  constexpr int64_t kBeyondCaches = 4 << 20;
  const std::vector<Segment>& segments = stages_->weights().table().segments();
  for (; segment_count_ < std::ssize(segments) && updated_elements_ < kBeyondCaches;
       ++segment_count_) {
    updated_elements_ = RoundUp(segments[segment_count_].first + segments[segment_count_].size, 64);
  }
  segments_ = backend.Allocate(segment_count_ * int64_t{sizeof(Segment)}, "segments");
  backend.Upload(segments_.data(), segments.data(), segments_.size());
  moments_ = backend.Allocate(3 * updated_elements_ * kFloatBytes, "the optimizer's state");
  squares_ = backend.Allocate(segment_count_ * int64_t{sizeof(double)}, "gradient norms");
  const AdamScalars scalars = {.lr = 0, .gradient_scale = 1, .correction1 = 1, .correction2 = 1};
  scalars_ = backend.Allocate(sizeof(scalars), "Adam's scalars");
  backend.Upload(scalars_.data(), &scalars, sizeof(scalars));
  backend.Synchronize();

  stage_seconds_.resize(plans_[0].stages_size());
  Round(true);
  std::ranges::fill(stage_seconds_, StageSeries{});
  round_seconds_.clear();
  optimizer_seconds_.clear();
  copy_seconds_.clear();
}

double UnitTimer::Timed(FunctionRef<void()> work) {
  backend_.Mark(0);
  work();
  backend_.Mark(1);
  backend_.Synchronize();
  return backend_.SecondsBetween(0, 1);
}

void UnitTimer::Run(Mode mode) {
  const bool recompute = mode == Mode::kRecompute;
  const proto::Plan& plan = plans_[recompute ? 1 : 0];
  Executor& executor = *executors_[recompute ? 1 : 0];
  FeedRunner runner(*stages_, {feed_, mode});
  executor.Run(runner, {feed_.present().begin(), feed_.present().begin() + plan.microbatches()});
  transport_->Finish();
  if (!recompute) round_seconds_.push_back(executor.Times().busy_seconds);
  const std::vector<Span> spans = executor.Spans();
  for (int position = 0; position < std::ssize(spans); ++position) {
    const Action& action = plan.ranks(0).actions(position);
    StageSeries& series = stage_seconds_[action.stage()];
    // A reading is the mean over a window's slices.
    Series& readings = recompute ? series.recomputed : series.by_kind[action.kind()];
    const bool forward = action.kind() == Action::F;
    const int first_slice = forward ? 0 : spec_.window_slices - 1;
    if (action.microbatch() % spec_.window_slices == first_slice && (forward || !recompute)) {
      readings.push_back(0);
    }
    readings.back() += spans[position].seconds() / spec_.window_slices;
  }
}

void UnitTimer::Update() {
  Parameters& parameters = stages_->weights().parameters();
  float* moments = moments_.As<float>();
  const bool rounds = spec_.precision == DType::kBf16;
  std::byte* operands = parameters.WeightsAt(0, 0).data();
  optimizer_seconds_.push_back(Timed([&] {
    backend_.SumSquares(
        {segments_.As<Segment>(), segment_count_, parameters.gradients(), squares_.As<double>()});
    backend_.AdamW(
        {.segments = segments_.As<Segment>(),
         .count = segment_count_,
         .scalars = scalars_.As<AdamScalars>(),
         .epsilon = 1,
         .weights = rounds ? moments + 2 * updated_elements_ : reinterpret_cast<float*>(operands),
         .gradients = parameters.gradients(),
         .first_moments = moments,
         .second_moments = moments + updated_elements_,
         .bf16_weights = rounds ? operands : nullptr});
  }));
  copy_seconds_.push_back(Timed([&] {
    backend_.Copy(moments, moments + updated_elements_, updated_elements_ * kFloatBytes);
  }));
}

void UnitTimer::Round(bool with_recomputation) {
  // A corpus may be too small for more than one micro-batch.
  std::vector<Microbatch> microbatches;
  double batching_seconds_per_token = 0;
  while (std::ssize(microbatches) < kWindows) {
    if (unused_.empty()) {
      const auto start = Clock::now();
      unused_ = batcher_->Next();
      batching_seconds_per_token =
          SecondsSince(start) / spec_.window_rows() / static_cast<double>(unused_.size());
    }
    microbatches.push_back(unused_.front());
    unused_ = unused_.subspan(1);
  }
  const auto start = Clock::now();
  feed_.Pack(microbatches, 1);
  if (batching_seconds_per_token > 0) {
    packing_seconds_.push_back(batching_seconds_per_token +
                               SecondsSince(start) / spec_.window_rows() / kWindows);
  }
  Run(Mode::kTrain);
  if (with_recomputation) Run(Mode::kRecompute);
  Update();
}

// The planner adds the copying of a stage's messages, so it is taken out here.
proto::PassSeconds UnitTimer::PerUnit(int stage, double copy_seconds_per_byte) const {
  const auto& stages = plans_[0].stages();
  const int64_t bytes =
      stages[stage].boundary_bytes() + (stage > 0 ? stages[stage - 1].boundary_bytes() : 0);
  const auto net = [&](const Series& series, int passes) {
    const double copies = passes * static_cast<double>(bytes) * copy_seconds_per_byte;
    // The embedding counts with the first layer, and the head as one unit.
    return std::max(0.0, Typical(series) - copies) / stages[stage].units();
  };
  const StageSeries& series = stage_seconds_[stage];
  proto::PassSeconds seconds;
  seconds.set_forward(net(series.by_kind[Action::F], 1));
  seconds.set_input_gradient(net(series.by_kind[Action::B], 1));
  seconds.set_weight_gradient(net(series.by_kind[Action::W], 0));
  seconds.set_backward(net(series.by_kind[Action::BW], 1));
  seconds.set_recomputed(net(series.recomputed, 2));
  return seconds;
}

UnitTimes UnitTimer::Measure(double seconds) {
  const auto start = Clock::now();
  for (int round = 0; round < 2 || SecondsSince(start) * (round + 0.5) / round < seconds; ++round) {
    Round(recomputes_ || round % 4 == 0);
  }
  const auto elements = static_cast<double>(updated_elements_);
  proto::Costs costs;
  costs.set_optimizer_seconds_per_parameter(Typical(optimizer_seconds_) / elements);
  costs.set_copy_seconds_per_byte(Typical(copy_seconds_) / elements / kFloatBytes);
  costs.set_packing_seconds_per_token(Typical(packing_seconds_));

  // The embedding is what a first layer costs beyond the others. A lone layer keeps it.
  proto::PassSeconds& embedding = *costs.mutable_embedding();
  const int stacks = (spec_.depth.encoder > 1 ? 1 : 0) + (spec_.depth.decoder > 1 ? 1 : 0);
  int stage = 0;
  for (const Stack stack : {Stack::kEncoder, Stack::kDecoder}) {
    if (spec_.depth.of(stack) == 0) continue;
    const proto::PassSeconds first = PerUnit(stage++, costs.copy_seconds_per_byte());
    proto::PassSeconds& layer =
        stack == Stack::kEncoder ? *costs.mutable_encoder_layer() : *costs.mutable_decoder_layer();
    layer = spec_.depth.of(stack) == 1 ? first : PerUnit(stage++, costs.copy_seconds_per_byte());
    const auto excess = [&](double a, double b) {
      return std::max(0.0, a - b) / std::max(stacks, 1);
    };
    embedding = Combine(embedding, Combine(first, layer, excess), std::plus<>());
  }
  *costs.mutable_head() = PerUnit(stage, costs.copy_seconds_per_byte());
  return {costs, round_seconds_};
}

}  // namespace deeppipe
