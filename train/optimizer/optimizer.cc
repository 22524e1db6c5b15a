#include "train/optimizer/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/description.h"
#include "runtime/arena.h"

namespace deeppipe {
namespace {

enum GraphKind : uint8_t { kNorms, kUpdate };

}  // namespace

Optimizer::Optimizer(Engine& engine, const proto::OptimizerConfig& config)
    : rank_(engine.rank()),
      backend_(rank_.backend),
      weights_(engine.stages().weights()),
      parameters_(weights_.parameters()),
      config_(config) {
  rank_.world.Together([&] { Allocate(engine); }, "the optimizer to be allocated");
  NumberSegments(engine.job().plan.stages_size());
  backend_.Rehearse([&] {
    QueueNorms();
    QueueUpdate();
  });
}

void Optimizer::AllocateMoments() {
  const TensorTable& table = weights_.table();
  for (const ParameterGroup& group : weights_.groups()) {
    const Shard& shard = group.own;
    const int64_t gap = table.SecondGapAt(shard.first);
    owned_.push_back(
        {.shard = shard,
         .weights = group.master,
         .second_gap = gap,
         .second_size = shard.size - table.SecondGapAt(shard.first + shard.size) + gap});
  }
  const auto bind = [&](Arena arena) {
    for (OwnedState& state : owned_) {
      state.first_moments = arena.Take<float>(state.shard.size);
      state.second_moments = arena.Take<float>(state.second_size);
    }
    return arena.used();
  };
  moments_ = backend_.Allocate(bind(Arena()), "the optimizer's moments");
  bind(Arena(moments_.span()));
}

void Optimizer::Allocate(const Engine& engine) {
  AllocateMoments();
  const TensorTable& table = weights_.table();
  std::vector<Segment> segments = table.segments();
  const int64_t count = std::ssize(segments);
  for (const OwnedState& state : owned_) {
    Range& adamw = adamw_segments_.emplace_back(Range{static_cast<int>(segments.size()), 0});
    for (int i = state.shard.segments.first; i < state.shard.segments.end(); ++i) {
      segments[i].first -= state.shard.first;
      segments[i].second_gap -= state.second_gap;
      if (table.TensorOf(table.segments()[i]).muon) continue;
      segments.push_back(segments[i]);
      ++adamw.count;
    }
  }
  segments_ = backend_.Allocate(std::ssize(segments) * int64_t{sizeof(Segment)}, "segments");
  squares_ = backend_.Allocate(count * int64_t{sizeof(double)}, "gradient norms");
  host_squares_ = backend_.AllocateHost(squares_.size(), "gradient norms");
  scalars_ = backend_.Allocate(sizeof(AdamScalars), "Adam's scalars");
  host_scalars_ = backend_.AllocateHost(sizeof(AdamScalars), "Adam's scalars");
  backend_.Upload(segments_.data(), segments.data(), segments_.size());
  backend_.Synchronize();

  replicas_ = std::make_unique<ReplicaShards>(weights_, backend_);
  shared_table_ =
      std::make_unique<SharedTable>(engine.job().plan, rank_.place.rank, weights_, backend_);
  muon_ = std::make_unique<MuonMatrices>(
      weights_, owned_, ModelDescription(engine.spec()).MuonBytes(engine.device().is_gpu),
      backend_);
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
      .skip = update.skip ? 1 : 0};
  backend_.Upload(scalars_.data(), host_scalars_.data(), sizeof(AdamScalars));
  QueueUpdate();
  executor.Run(Phase::kAfterUpdate);
  shared_table_->CopyOwnRows();
}

void Optimizer::QueueUpdate() {
  backend_.Replay({this, kUpdate}, [&] {
    muon_->QueueUpdate(scalars_.As<AdamScalars>(), static_cast<float>(config_.weight_decay()));
    for (size_t group = 0; group < owned_.size(); ++group) {
      const OwnedState& state = owned_[group];
      const Shard& shard = state.shard;
      const Range segments = adamw_segments_[group];
      if (segments.count == 0) continue;
      const bool rounds = parameters_.precision() == DType::kBf16;
      backend_.AdamW(
          {.segments = segments_.As<Segment>() + segments.first,
           .count = segments.count,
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
