#include "train/optimizer/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/arena.h"

namespace deeppipe {
namespace {

enum GraphKind : uint8_t { kNorms, kUpdate };

}  // namespace

Optimizer::Optimizer(RankContext rank, Weights& weights, const proto::OptimizerConfig& config,
                     const proto::Plan& plan)
    : rank_(rank),
      backend_(rank.backend),
      weights_(weights),
      parameters_(weights.parameters()),
      config_(config) {
  rank.world.Together([&] { Allocate(plan); }, "the optimizer to be allocated");
  NumberSegments(plan.stages_size());
  backend_.Rehearse([&] {
    QueueNorms();
    QueueUpdate();
  });
}

void Optimizer::Allocate(const proto::Plan& plan) {
  const RankPlace& place = rank_.place;
  std::vector<Segment> segments = weights_.table().segments();
  for (const ParameterGroup& group : weights_.groups()) {
    const Shard& shard = group.own;
    owned_.push_back({shard, group.master});
    for (int i = shard.segments.first; i < shard.segments.end(); ++i) {
      segments[i].first -= shard.first;
    }
  }
  const auto bind_moments = [&](Arena arena) {
    for (OwnedState& state : owned_) {
      state.first_moments = arena.Take<float>(state.shard.size);
      state.second_moments = arena.Take<float>(state.shard.size);
    }
    return arena.used();
  };
  moments_ = backend_.Allocate(bind_moments(Arena()), "Adam's moments");
  bind_moments(Arena(moments_.span()));

  const int64_t count = std::ssize(segments);
  segments_ = backend_.Allocate(count * int64_t{sizeof(Segment)}, "segments");
  squares_ = backend_.Allocate(count * int64_t{sizeof(double)}, "gradient norms");
  host_squares_ = backend_.AllocateHost(squares_.size(), "gradient norms");
  scalars_ = backend_.Allocate(sizeof(AdamScalars), "Adam's scalars");
  host_scalars_ = backend_.AllocateHost(sizeof(AdamScalars), "Adam's scalars");
  backend_.Upload(segments_.data(), segments.data(), count * int64_t{sizeof(Segment)});
  backend_.Synchronize();

  replicas_ = std::make_unique<ReplicaShards>(weights_, backend_);
  shared_table_ = std::make_unique<SharedTable>(plan, place.rank, weights_, backend_);
}

// The global order is the model's.
void Optimizer::NumberSegments(int stages) {
  const std::vector<ParameterGroup>& groups = weights_.groups();
  std::vector<double> counts(stages);
  for (const ParameterGroup& group : groups) {
    if (rank_.place.replica.index == 0) counts[group.stage] = group.segments.count;
  }
  rank_.world.Merge(counts, "the parameters to be counted");
  total_segments_ = static_cast<int>(std::reduce(counts.begin(), counts.end()));
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0.0);
  for (size_t i = 0; i < groups.size(); ++i) {
    global_segments_.push_back(static_cast<int>(counts[groups[i].stage]) +
                               owned_[i].shard.segments.first - groups[i].segments.first);
  }
}

std::span<std::byte> Optimizer::MemoryOf(const proto::Action& transfer) {
  return IsBetweenReplicas(transfer) ? replicas_->MemoryOf(transfer)
                                     : shared_table_->MemoryOf(transfer);
}

void Optimizer::ReduceGradients(Executor& executor) {
  shared_table_->SumGradients();
  executor.Run(Phase::kAfterTiedSum);
  replicas_->ClearSentGradients();
  QueueNorms();
  backend_.Download(host_squares_.data(), squares_.data(), squares_.size());
}

void Optimizer::QueueNorms() {
  backend_.Replay({this, kNorms}, [&] {
    for (const OwnedState& state : owned_) {
      const Range segments = state.shard.segments;
      if (segments.count == 0) continue;
      backend_.SumSquares({.segments = segments_.As<Segment>() + segments.first,
                           .count = segments.count,
                           .values = parameters_.gradients() + state.shard.first,
                           .sums = squares_.As<double>() + segments.first});
    }
  });
}

void Optimizer::ReadSquares(std::span<double> squares) const {
  for (size_t i = 0; i < owned_.size(); ++i) {
    const Range segments = owned_[i].shard.segments;
    std::copy_n(host_squares_.As<double>() + segments.first, segments.count,
                squares.begin() + global_segments_[i]);
  }
}

void Optimizer::Apply(const Update& update, Executor& executor) {
  // PyTorch's clip_grad_norm_ has the same guard against a zero norm.
  const double clip = config_.clip_norm() / (update.gradient_norm + 1e-6);
  const auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, update.number)));
  };
  *host_scalars_.As<AdamScalars>() = {
      .lr = static_cast<float>(update.lr),
      .gradient_scale = config_.clip_norm() > 0 && clip < 1 ? static_cast<float>(clip) : 1,
      .correction1 = correction(config_.beta1()),
      .correction2 = correction(config_.beta2()),
      .skip = std::isfinite(update.gradient_norm) ? 0 : 1};
  backend_.Upload(scalars_.data(), host_scalars_.data(), sizeof(AdamScalars));
  QueueUpdate();
  executor.Run(Phase::kAfterUpdate);
  shared_table_->CopyOwnRows();
}

void Optimizer::QueueUpdate() {
  backend_.Replay({this, kUpdate}, [&] {
    for (const OwnedState& state : owned_) {
      const Shard& shard = state.shard;
      if (shard.segments.count == 0) continue;
      const bool rounds = parameters_.precision() == DType::kBf16;
      backend_.AdamW(
          {.segments = segments_.As<Segment>() + shard.segments.first,
           .count = shard.segments.count,
           .scalars = scalars_.As<AdamScalars>(),
           .beta1 = static_cast<float>(config_.beta1()),
           .beta2 = static_cast<float>(config_.beta2()),
           .epsilon = static_cast<float>(config_.eps()),
           .weight_decay = static_cast<float>(config_.weight_decay()),
           .weights = state.weights,
           .gradients = parameters_.gradients() + shard.first,
           .first_moments = state.first_moments,
           .second_moments = state.second_moments,
           .bf16_weights = rounds ? parameters_.WeightsAt(shard.first, 0).data() : nullptr});
    }
  });
}

}  // namespace deeppipe
