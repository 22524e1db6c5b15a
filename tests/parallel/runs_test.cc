// Plans for runs of dependent micro-batches, which are the slices of a window.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "parallel/plan/validator.h"
#include "parallel/planner.h"
#include "parallel/schedule/ideal.h"
#include "parallel/schedule/memory.h"
#include "parallel/simulate/breakdown.h"
#include "parallel/simulate/order_timing.h"
#include "runtime/io/choice.h"
#include "tests/parallel/chains.h"

namespace deeppipe {
namespace {

using proto::Action;
using testing::HasSubstr;
using testing::Optional;

TEST(Runs, DivideTheIdleTimeOf1F1BByTheirLength) {
  for (const int p : {2, 3, 8}) {
    for (const int k : {2, 4, 5}) {
      const int m = 2 * p * k;
      const IdealSchedule result = ScheduleIdeal({.schedule = proto::PipelineConfig::ONE_F_ONE_B,
                                                  .ranks = p,
                                                  .microbatches = m,
                                                  .slices = k});
      EXPECT_NEAR(result.makespan, 3 * m + 3 * (p - 1), 1e-9);
      EXPECT_EQ(result.peak_in_flight, p + k - 1);
    }
  }
}

TEST(Runs, HaveAValidOrderUnderEverySchedule) {
  for (const Schedule name : NamedSchedules()) {
    for (int shape = 0; shape < 5 * 4 * 4 * 3; ++shape) {
      const auto [p, k, runs, v] =
          std::tuple(1 + shape % 5, 2 + shape / 5 % 4, 1 + shape / 20 % 4, 1 + shape / 80);
      if (!AllowsChunks(name, v)) continue;
      const IdealSchedule result = ScheduleIdeal({name, p, runs * k, v, {}, {}, k});
      ASSERT_EQ(FindOrderFault(result.pipeline, result.order), std::nullopt)
          << fmt::format("{} p={} k={} runs={} v={}", WordOf(name), p, k, runs, v);
    }
  }
}

TEST(Runs, OfUnequalCostsAreSearchedWithinAnyCapThatHoldsOne) {
  SearchRandom random;
  for (int trial = 0; trial < 20; ++trial) {
    SCOPED_TRACE(trial);
    const int k = 2 + random.Below(4);
    IdealJob job = {kAutoSchedule, 1 + random.Below(4), k * (1 + random.Below(3)),
                    1 + random.Below(3)};
    job.slices = k;
    job.costs = {1, random.Real(0.5, 2), random.Real(0, 1), random.Real(0, 0.3), random.Real(0, 1)};
    job.max_in_flight = trial % 3 == 0 ? k : random.Real(k, k + job.ranks);
    const IdealSchedule found = ScheduleIdeal(job);
    ASSERT_EQ(FindOrderFault(found.pipeline, found.order), std::nullopt);
    EXPECT_LE(found.peak_in_flight, *job.max_in_flight);
    EXPECT_GE(found.makespan + 1e-9, LowerBound(found.pipeline, true));
  }
}

TEST(Runs, CostMoreTowardsTheirEndAndAsMuchInAll) {
  const IdealSchedule one =
      ScheduleIdeal({.microbatches = 4, .chunks = 1, .costs = {.growing_share = 1}, .slices = 4});
  EXPECT_DOUBLE_EQ(one.pipeline.Seconds({Action::F, 0, 0}), 0.25);
  EXPECT_DOUBLE_EQ(one.pipeline.Seconds({Action::B, 0, 3}), 1.75);
  EXPECT_DOUBLE_EQ(one.pipeline.Seconds({Action::W, 0, 3}), 1);
  EXPECT_NEAR(one.makespan, 12, 1e-9);
}

TEST(Runs, InAnotherOrderAreRefused) {
  const Pipeline pipeline = {.microbatches = 2, .stages = {{}}, .run_length = 2};
  const auto fault = [&](std::initializer_list<std::pair<Action::Kind, int>> tasks) {
    Order order(1);
    for (const auto& [kind, microbatch] : tasks) order[0].push_back({kind, 0, microbatch});
    return FindOrderFault(pipeline, order);
  };
  EXPECT_EQ(fault({{Action::F, 0}, {Action::F, 1}, {Action::BW, 1}, {Action::BW, 0}}),
            std::nullopt);
  EXPECT_THAT(fault({{Action::F, 1}, {Action::F, 0}, {Action::BW, 1}, {Action::BW, 0}}),
              Optional(HasSubstr("F of stage 0, micro-batch 1 before micro-batch 0")));
  EXPECT_THAT(fault({{Action::F, 0}, {Action::BW, 0}, {Action::F, 1}, {Action::BW, 1}}),
              Optional(HasSubstr("BW of stage 0, micro-batch 0 before micro-batch 1")));
  EXPECT_THAT(fault({{Action::F, 0},
                     {Action::F, 1},
                     {Action::B, 1},
                     {Action::B, 0},
                     {Action::W, 0},
                     {Action::W, 1}}),
              Optional(HasSubstr("W of stage 0, micro-batch 0 before micro-batch 1")));
}

TEST(Runs, ArePlannedWithinMemoryThatCountsWhatTheyShare) {
  SearchRandom random;
  for (int trial = 0; trial < 12; ++trial) {
    SCOPED_TRACE(trial);
    const int ranks = 1 + random.Below(4);
    const int k = 2 + random.Below(3);
    const int microbatches = k * (1 + random.Below(4));
    const int units = 2 * ranks + random.Below(12);
    Chain chain = InRuns(RandomChain(units, random), k);
    Machines machines = RandomMachines(ranks, random);
    const auto peak = [&](const proto::Plan& plan) {
      return std::ranges::max(PlannedMemory(chain, plan), {}, &RankMemory::total).total();
    };
    const int64_t cap = peak(FrugalPlan(chain, machines, {}, 4 * k)) * (1 + trial % 4);
    machines.memory_bytes.assign(ranks, cap);
    const proto::Plan plan = PlanTraining(chain, machines, {}, microbatches);
    EXPECT_EQ(FindPlanFault(PlanValidation(chain, machines, plan), units), std::nullopt);
    EXPECT_LE(peak(plan), cap);
    const Breakdown parts = BreakDown(chain, machines, plan);
    EXPECT_GE(parts.pipeline_seconds + 1e-9, parts.floor_seconds);
    const int64_t before = PlannedMemory(chain, plan)[plan.stages(0).rank()].activations;
    chain.units[0].run_bytes += 1000;
    EXPECT_EQ(PlannedMemory(chain, plan)[plan.stages(0).rank()].activations, before + 1000);
  }
}

}  // namespace
}  // namespace deeppipe
