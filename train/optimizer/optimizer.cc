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
                     const Plans& plans)
    : rank_(rank),
      backend_(rank.backend),
      weights_(weights),
      parameters_(weights.parameters()),
      config_(config) {
  rank.world.Together([&] { Allocate(plans); }, "the optimizer to be allocated");
  NumberSegments(plans.training.stages_size());
  backend_.Rehearse([&] {
    QueueNorms();
    QueueUpdate();
  });
  // The weights are equal already. This opens the links between replicas before step 1.
  exchange_->ShareWeights();
  rank.transport.Finish();
}

void Optimizer::Allocate(const Plans& plans) {
  const RankPlace& place = rank_.place;
  std::vector<Segment> segments = weights_.table().segments();
  for (const ParameterGroup& group : weights_.groups()) {
    const Shard shard = ShardOf(weights_.table(), group.segments, place.replica);
    owned_.push_back({.shard = shard,
                      .original = group.stage != ParameterGroup::kSharedEmbeddings ||
                                  plans.training.stages(0).rank() == place.rank});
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

  // Either executor may run while the new weights are still on their way.
  const int first_id = std::max(plans.training.ranks(place.rank).actions_size(),
                                plans.forward.ranks(place.rank).actions_size());
  exchange_ =
      std::make_unique<ReplicaExchange>(weights_, place, first_id, backend_, rank_.transport);
}

// The global order is the shared embeddings, and then the stages in model order.
void Optimizer::NumberSegments(int stages) {
  const std::vector<ParameterGroup>& groups = weights_.groups();
  std::vector<double> counts(1 + stages);
  for (size_t i = 0; i < groups.size(); ++i) {
    if (rank_.place.replica.index == 0 && owned_[i].original) {
      counts[1 + groups[i].stage] = groups[i].segments.count;
    }
  }
  rank_.world.Merge(counts, "the parameters to be counted");
  total_segments_ = static_cast<int>(std::reduce(counts.begin(), counts.end()));
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0.0);
  for (size_t i = 0; i < groups.size(); ++i) {
    global_segments_.push_back(static_cast<int>(counts[1 + groups[i].stage]) +
                               owned_[i].shard.segments.first - groups[i].segments.first);
  }
}

void Optimizer::ShareGradients(int stage) {
  const std::vector<ParameterGroup>& groups = weights_.groups();
  const auto group = std::ranges::find(groups, stage, &ParameterGroup::stage);
  exchange_->StartGradients(static_cast<int>(group - groups.begin()));
}

// Every rank that holds the shared embeddings adds the same gradients in the same order, so its
// copies stay equal.
void Optimizer::SumSharedGradients() {
  const std::optional<Parameter>& shared = weights_.table().shared_embeddings();
  if (!shared) return;
  for (Parameter use = *shared; ++use.use < parameters_.shared_uses();) {
    const Tensor gradient = parameters_.Gradient(use);
    backend_.Add(parameters_.Gradient(*shared).Row<float>(), gradient.Row<float>(), shared->size());
    backend_.Fill(gradient.data, 0, gradient.bytes());
  }
  ShareGradients(ParameterGroup::kSharedEmbeddings);
}

void Optimizer::ReduceGradients() {
  SumSharedGradients();
  exchange_->SumGradients();
  QueueNorms();
  backend_.Download(host_squares_.data(), squares_.data(), squares_.size());
}

void Optimizer::QueueNorms() {
  backend_.Replay({this, kNorms}, [&] {
    for (const OwnedState& state : owned_) {
      const Range segments = state.shard.segments;
      if (segments.count == 0 || !state.original) continue;
      backend_.SumSquares({.segments = segments_.As<Segment>() + segments.first,
                           .count = segments.count,
                           .values = parameters_.gradients() + state.shard.first,
                           .sums = squares_.As<double>() + segments.first});
    }
  });
}

void Optimizer::ReadSquares(std::span<double> squares) const {
  for (size_t i = 0; i < owned_.size(); ++i) {
    if (!owned_[i].original) continue;
    const Range segments = owned_[i].shard.segments;
    std::copy_n(host_squares_.As<double>() + segments.first, segments.count,
                squares.begin() + global_segments_[i]);
  }
}

void Optimizer::Apply(const Update& update) {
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
  exchange_->ShareWeights();
}

void Optimizer::QueueUpdate() {
  backend_.Replay({this, kUpdate}, [&] {
    for (const OwnedState& state : owned_) {
      const Shard& shard = state.shard;
      if (shard.segments.count == 0) continue;
      std::byte* bf16 = parameters_.bf16_weights();
      backend_.AdamW(
          {.segments = segments_.As<Segment>() + shard.segments.first,
           .count = shard.segments.count,
           .scalars = scalars_.As<AdamScalars>(),
           .beta1 = static_cast<float>(config_.beta1()),
           .beta2 = static_cast<float>(config_.beta2()),
           .epsilon = static_cast<float>(config_.eps()),
           .weight_decay = static_cast<float>(config_.weight_decay()),
           .weights = parameters_.weights() + shard.first,
           .gradients = parameters_.gradients() + shard.first,
           .first_moments = state.first_moments,
           .second_moments = state.second_moments,
           .bf16_weights = bf16 == nullptr ? nullptr : bf16 + shard.first * SizeOf(DType::kBf16)});
    }
  });
}

}  // namespace deeppipe
