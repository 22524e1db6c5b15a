#include "study/forecast/jitter.h"

#include <algorithm>
#include <cmath>

namespace deeppipe {
namespace {

// Every second rank takes `1 + change` times as long, and the others `1 - change`.
Chain AtUnequalSpeeds(Chain chain, const proto::Plan& plan, double change) {
  int index = 0;
  for (const proto::Stage& stage : plan.stages()) {
    const auto scale = [&](Unit& unit) {
      for (double* seconds :
           {&unit.forward_seconds, &unit.input_gradient_seconds, &unit.weight_gradient_seconds,
            &unit.split_seconds, &unit.recompute_seconds, &unit.optimizer_seconds,
            &unit.forward_growth, &unit.backward_growth}) {
        *seconds *= stage.rank() % 2 == 0 ? 1 + change : 1 - change;
      }
    };
    for (int i = 0; i < stage.chain_units(); ++i) scale(chain.units[index++]);
    if (index == std::ssize(chain.units)) std::ranges::for_each(chain.tail_in_last_stage, scale);
  }
  return chain;
}

}  // namespace

// Takes the mean of two steps, in which first one half of the ranks is slow and then the other.
// Replicas wait for the slowest of them, but only once a step. The profiler compares single
// micro-batches, whose differences partly cancel in a sum.
void AddJitter(double jitter, Forecast& forecast) {
  Breakdown& time = forecast.time;
  if (jitter <= 0 || time.pipeline_seconds <= 0) return;
  double pipeline = 0;
  double optimizer = 0;
  for (const double change : {jitter, -jitter}) {
    const Breakdown uneven = BreakDown(AtUnequalSpeeds(forecast.chain, forecast.plan, change),
                                       forecast.machines, forecast.plan);
    pipeline += uneven.pipeline_seconds / 2;
    optimizer += uneven.optimizer_seconds / 2;
  }
  if (forecast.machines.replicas > 1) {
    pipeline *= 1 + jitter / std::sqrt(forecast.plan.microbatches());
    optimizer = (1 + jitter) * time.optimizer_seconds;
  }
  const double steady = std::min(1.0, time.pipeline_seconds / pipeline);
  for (double* share : {&time.imbalance, &time.fill_and_drain, &time.links}) *share *= steady;
  forecast.jitter = 1 - steady;
  time.pipeline_seconds = pipeline;
  time.optimizer_seconds = optimizer;
}

}  // namespace deeppipe
