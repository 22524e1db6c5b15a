#include "parallel/simulate/step_cost.h"

#include <algorithm>

namespace deeppipe {
namespace {

std::vector<double> RankOptimizerSeconds(const Chain& chain, const Pipeline& pipeline) {
  std::vector<double> seconds(pipeline.ranks, chain.rank_overhead_seconds);
  for (const StageCost& stage : pipeline.stages) seconds[stage.rank] += stage.optimizer;
  return seconds;
}

// A rank adds each use's gradient into the part that it owns, and clears its own uses' gradients.
double TiedSumSeconds(const Chain& chain, const TiedShare& share) {
  const auto added = static_cast<double>((share.uses + share.other_uses) * share.owned_bytes);
  const auto cleared = static_cast<double>(share.uses * share.whole_bytes);
  return (1.25 * added + 0.75 * cleared) * chain.copy_seconds_per_byte;
}

// Moves each rank's time on to the end of its last action.
void Pass(const Timeline& timeline, std::vector<double>& times) {
  for (size_t rank = 0; rank < times.size(); ++rank) {
    for (const Span& span : timeline[rank]) times[rank] = std::max(times[rank], span.end);
  }
}

}  // namespace

double OptimizerSeconds(const Chain& chain, const Pipeline& pipeline) {
  return std::ranges::max(RankOptimizerSeconds(chain, pipeline));
}

StepTiming TimeStep(const Chain& chain, const Machines& machines, const proto::Plan& plan) {
  const Pipeline pipeline = MakePipeline(chain, machines, LayoutOf(plan), plan.microbatches());
  const std::vector<TiedShare> shares = TiedShares(pipeline);
  StepTiming step = {.timeline = Simulate(pipeline, machines, plan)};
  std::vector<double> times(pipeline.ranks);
  Pass(step.timeline, times);
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    int last = plan.ranks(rank).actions_size() - 1;
    while (IsTransfer(plan.ranks(rank).actions(last))) --last;
    step.passes_end = std::max(step.passes_end, step.timeline[rank][last].end);
    times[rank] += TiedSumSeconds(chain, shares[rank]);
  }
  Pass(Simulate(pipeline, machines, plan, Phase::kAfterTiedSum, times), times);

  // The gradient's norm needs every rank's gradients.
  const double whole_at = std::ranges::max(times);
  times = RankOptimizerSeconds(chain, pipeline);
  for (double& time : times) time += whole_at;
  Pass(Simulate(pipeline, machines, plan, Phase::kAfterUpdate, times), times);
  for (int rank = 0; rank < pipeline.ranks; ++rank) {
    // A rank with a use copies the part that it owns into the whole, unless they are the same.
    const TiedShare& share = shares[rank];
    const bool copies = share.uses > 0 && share.owned_bytes < share.whole_bytes;
    const auto bytes = static_cast<double>(copies ? share.owned_bytes : 0);
    step.end = std::max(step.end, times[rank] + bytes * chain.copy_seconds_per_byte);
  }
  return step;
}

double ClosingSeconds(const Machines& machines, const Pipeline& pipeline) {
  // The first stage's rank sends gradients to the other owners, and gets new values back.
  const int first = pipeline.stages.front().rank;
  const double messages = TiedShares(pipeline)[first].uses + pipeline.weight_share;
  double tied = 0;
  std::vector<double> exchanges(pipeline.ranks);
  for (const StageCost& stage : pipeline.stages) {
    // The pipeline hides a brief exchange of gradients, but for that of a rank's last stage to
    // finish.
    const bool hidden =
        stage.HasBriefExchange() && stage.tied_bytes == 0 && exchanges[stage.rank] > 0;
    exchanges[stage.rank] += (pipeline.weight_share + (hidden ? 0 : 1)) * stage.closing_exchange;
    if (stage.tied_bytes == 0 || stage.rank == first) continue;
    tied +=
        messages * machines.Between(first, stage.rank).Seconds(stage.tied_bytes, /*closing=*/true);
  }
  return tied + std::ranges::max(exchanges);
}

}  // namespace deeppipe
