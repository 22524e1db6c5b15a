// Schedules, the search, the validator and plan files.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "parallel/plan/validator.h"
#include "parallel/planner.h"
#include "parallel/schedule/ideal.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/partition.h"
#include "parallel/schedule/plan_file.h"
#include "parallel/schedule/schedules.h"
#include "parallel/simulate/breakdown.h"
#include "parallel/simulate/drawing.h"
#include "parallel/simulate/order_timing.h"
#include "parallel/simulate/simulator.h"
#include "parallel/simulate/step_cost.h"
#include "parallel/simulate/trace.h"
#include "runtime/io/choice.h"
#include "runtime/io/files.h"
#include "tests/parallel/chains.h"
#include "tests/support/temp_folder.h"

namespace deeppipe {
namespace {

using proto::Action;
using testing::AllOf;
using testing::HasSubstr;
using testing::Optional;
using testing::ThrowsMessage;

int64_t PeakBytes(const Chain& chain, const proto::Plan& plan) {
  return std::ranges::max(PlannedMemory(chain, plan), {}, &RankMemory::total).total();
}

TEST(NamedSchedules, MeetTheirClosedForms) {
  const auto [f, b, w] = std::tuple(1.0, 1.25, 0.75);
  for (const int p : {1, 2, 3, 4, 8, 16}) {
    for (const int m : {2 * p, 4 * p}) {
      const auto expect = [&](const char* name, int v, IdealCosts costs, double idle, double peak) {
        SCOPED_TRACE(fmt::format("{} p={} m={} v={}", name, p, m, v));
        const IdealSchedule result = ScheduleIdeal({ChoiceOf<Schedule>(name), p, m, v, costs});
        EXPECT_NEAR(result.makespan, 3 * m + idle, 1e-9);
        EXPECT_NEAR(result.bubble, idle / (3 * m + idle), 1e-9);
        EXPECT_NEAR(result.peak_in_flight, peak, 1e-9);
      };
      expect("gpipe", 1, {f, b, w}, (p - 1) * 3.0, m);
      expect("1f1b", 1, {f, b, w}, (p - 1) * 3.0, p);
      for (const int v : {2, 3, 4}) {
        expect("interleaved", v, {f, b, w}, (p - 1) * 3.0 / v, p + (p - 1.0) / v);
      }
      for (const int v : {1, 2, 3, 4}) {
        expect("zero_bubble", v, {f, b, w}, (p - 1) * (f + b - w) / v, p);
      }
      expect("zb_v", 2, {1, 1, 1}, (p - 1) / 2.0, p);
    }
  }
}

TEST(NamedSchedules, AreValidForAnyCountOfMicrobatches) {
  for (const Schedule name : NamedSchedules()) {
    for (int p = 1; p <= 6; ++p) {
      for (int m = 1; m <= 3 * p + 1; ++m) {
        for (int v = 1; v <= 4; ++v) {
          if (!AllowsChunks(name, v)) continue;
          const IdealSchedule result = ScheduleIdeal({name, p, m, v});
          ASSERT_EQ(FindOrderFault(result.pipeline, result.order), std::nullopt)
              << WordOf(name) << " p=" << p << " m=" << m << " v=" << v;
        }
      }
    }
  }
}

TEST(IdealAuto, KeepsItsCapAndLiesBetweenTheBoundAndTheNamedSchedules) {
  SearchRandom random;
  for (int trial = 0; trial < 25; ++trial) {
    IdealJob job = {kAutoSchedule, 1 + random.Below(5), 1 + random.Below(9), 1 + random.Below(3)};
    job.costs = {1, random.Real(0.5, 2), random.Real(0, 1.5), random.Real(0, 0.3)};
    job.max_in_flight = random.Real(1, 1.5 * job.ranks);
    SCOPED_TRACE(trial);
    const IdealSchedule found = ScheduleIdeal(job);
    ASSERT_EQ(FindOrderFault(found.pipeline, found.order), std::nullopt);
    EXPECT_LE(found.peak_in_flight, *job.max_in_flight);
    const auto [f, b, w, c, growing] = job.costs;
    EXPECT_GE(found.makespan + 1e-9,
              job.microbatches * (f + b + w) + (job.ranks - 1) * (f / *job.chunks + c));
    for (const Schedule name : NamedSchedules()) {
      if (!AllowsChunks(name, *job.chunks)) continue;
      const IdealSchedule named =
          ScheduleIdeal({name, job.ranks, job.microbatches, job.chunks, job.costs});
      if (named.peak_in_flight > *job.max_in_flight) continue;
      EXPECT_LE(found.makespan, named.makespan + 1e-9) << WordOf(name);
    }
  }
}

TEST(IdealAuto, MatchesVHalfAndVMinInTheirMemory) {
  const auto idle = [](double cap) {
    return ScheduleIdeal({kAutoSchedule, 8, 16, 2, {}, cap}).makespan - 3 * 16;
  };
  EXPECT_LE(idle((8 + 2) / 2.0), (3 * 8 - 7) / 2.0);
  EXPECT_LE(idle((8 + 4) / 3.0), 2 * 8 - 2.5);
}

TEST(Planner, GivesValidPlansWithinMemoryAndAboveTheBound) {
  SearchRandom random;
  for (int trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    const int ranks = 1 + random.Below(5);
    const int chunks = 1 + random.Below(3);
    const int microbatches = 1 + random.Below(10);
    const int units = ranks * std::max(2, chunks) + random.Below(20);
    const Chain chain = RandomChain(units, random);
    Machines machines = RandomMachines(ranks, random);
    const int64_t least = PeakBytes(chain, FrugalPlan(chain, machines, {.chunks = chunks}, 4));
    const auto cap = static_cast<int64_t>(static_cast<double>(least) * random.Real(1, 6));
    machines.memory_bytes.assign(ranks, cap);
    const auto seconds = [&](std::string_view name, const std::string& more) {
      const proto::Plan plan = PlanTraining(
          chain, machines, Keys(fmt::format("schedule: '{}' chunks: {} {}", name, chunks, more)),
          microbatches);
      EXPECT_EQ(FindPlanFault(plan, units), std::nullopt);
      EXPECT_EQ(FindPlanFault(PlanValidation(chain, machines, plan), units), std::nullopt);
      EXPECT_EQ(plan.stages_size(), ranks * chunks);
      EXPECT_LE(PeakBytes(chain, plan), cap);
      const Breakdown parts = BreakDown(chain, machines, plan);
      EXPECT_GE(parts.pipeline_seconds + 1e-9,
                LowerBound(MakePipeline(chain, machines, LayoutOf(plan), microbatches), true));
      EXPECT_NEAR(parts.step_seconds(), TimeStep(chain, machines, plan).end, 1e-9);
      return parts.step_seconds();
    };
    const double searched = seconds("auto", "");
    for (const Schedule name : NamedSchedules()) {
      for (const char* more : {"recompute: false", "recompute: true"}) {
        try {
          if (AllowsChunks(name, chunks)) {
            EXPECT_LE(searched, seconds(WordOf(name), more) + 1e-6) << WordOf(name);
          }
        } catch (const OutOfMemory& error) {
          EXPECT_THAT(error.what(), ::testing::HasSubstr("does not fit"));
        }
      }
    }
  }
}

TEST(Planner, RepeatsItselfAndObeysTheKeysThatAreSet) {
  SearchRandom random;
  const Chain chain = RandomChain(13, random);
  const Machines machines = RandomMachines(2, random);
  const auto plan = [&](const char* keys) { return PlanTraining(chain, machines, Keys(keys), 5); };
  EXPECT_EQ(plan("").SerializeAsString(), plan("").SerializeAsString());
  EXPECT_TRUE(plan("recompute: true").recompute());
  EXPECT_EQ(LayoutOf(plan("partition: [1, 7, 4, 0]")).units, (std::vector{1, 7, 4, 1}));
  EXPECT_THAT([&] { plan("partition: [6, 5]"); }, ThrowsMessage<UserError>(HasSubstr("up to 11")));
  EXPECT_THAT([&] { plan("partition: [4, 4, 4]"); },
              ThrowsMessage<UserError>(HasSubstr("multiple of 2")));
  EXPECT_THAT([&] { plan("chunks: 7"); }, ThrowsMessage<UserError>(HasSubstr("at most 6")));
  EXPECT_THAT([&] { plan("schedule: 'zb_v' chunks: 3"); },
              ThrowsMessage<UserError>(HasSubstr("2 stages per rank")));
}

TEST(Planner, PartitionsKeepTheirMeaningAndCanSplitTheHead) {
  SearchRandom random;
  Chain chain = RandomChain(1 + 6 + 5, random, 5);
  chain.lead = 1;
  const auto units = [&](const char* keys) {
    return LayoutOf(PlanTraining(chain, {}, Keys(keys), 2)).units;
  };
  EXPECT_EQ(units("partition: [2, 4]"), (std::vector{3, 9}));
  EXPECT_EQ(units("partition: [6, 0]"), (std::vector{7, 5}));
  EXPECT_EQ(units("partition: [0, 6, 0, 0]"), (std::vector{1, 6, 2, 3}));
  EXPECT_EQ(units("partition: [6, 0] head_slices: [4, 1]"), (std::vector{11, 1}));
  for (const auto& [keys, cause] : {std::pair("partition: [3, 0, 3]", "stage 1 no layers"),
                                    {"partition: [6, 0] head_slices: [2, 2]", "5 slice(s)"},
                                    {"partition: [3, 3] head_slices: [2, 3]", "must end with 1"},
                                    {"partition: [6] head_slices: [2, 3]", "must end with 1"},
                                    {"partition: [6, 0, 0, 0, 0, 0, 0]", "stage 1 no layers"},
                                    {"head_slices: [2, 3]", "needs pipeline.partition"}}) {
    const char* written = keys;
    EXPECT_THAT([&] { units(written); }, ThrowsMessage<UserError>(HasSubstr(cause)));
  }
}

TEST(Planner, SendsNoSettledBytesThatARankHolds) {
  Chain chain;
  for (const int64_t settled : {8, 16, 24, 32, 0, 8, 16, 0}) {
    chain.units.push_back({.forward_seconds = 1, .boundary_bytes = 40, .settled_bytes = settled});
  }
  const Machines machines = {.ranks = 2, .within_host = {.seconds_per_byte = 1}};
  const auto sent = [&](const Layout& layout) {
    std::vector<double> bytes;
    for (const StageCost& stage : MakePipeline(chain, machines, layout, 2).stages) {
      bytes.push_back(stage.link_forward);
    }
    return bytes;
  };
  EXPECT_THAT(sent({std::vector(8, 1), Place(Placement::kLooped, 2, 4)}),
              testing::ElementsAre(40, 32, 24, 16, 40, 40, 32, 0));
  EXPECT_THAT(sent({{1, 1, 4, 2}, {0, 1, 0, 1}}), testing::ElementsAre(40, 32, 40, 0));
}

TEST(Planner, LetsANamedScheduleUseTheKeysThatAreUnset) {
  SearchRandom random;
  const Chain chain = RandomChain(24, random);
  Machines machines = RandomMachines(3, random);
  const auto plan = [&](const char* keys) { return PlanTraining(chain, machines, Keys(keys), 8); };
  EXPECT_FALSE(plan("schedule: 'gpipe'").recompute());
  machines.memory_bytes.assign(3, PeakBytes(chain, plan("schedule: 'gpipe' recompute: true")));
  EXPECT_TRUE(plan("schedule: 'gpipe'").recompute());
  EXPECT_THROW(plan("schedule: 'gpipe' recompute: false"), OutOfMemory);
}

TEST(Planner, NamesAMemoryThatThenFits) {
  SearchRandom random;
  const Chain chain = RandomChain(24, random);
  Machines machines = RandomMachines(3, random);
  const int64_t least = PeakBytes(chain, FrugalPlan(chain, machines, {}, 8));
  machines.memory_bytes.assign(3, least - 1);
  EXPECT_THAT([&] { PlanTraining(chain, machines, Keys("schedule: '1f1b'"), 8); },
              ThrowsMessage<OutOfMemory>(HasSubstr("would fit is " + FormatBytes(least))));
  machines.memory_bytes.assign(3, least);
  EXPECT_LE(PeakBytes(chain, PlanTraining(chain, machines, {}, 8)), least);
}

TEST(Partition, OwnsEveryUnitOnceForAnyCounts) {
  SearchRandom random;
  for (int units = 1; units <= 40; ++units) {
    const std::vector<double> costs = UnitSeconds(RandomChain(units, random), false);
    for (int ranks = 1; ranks <= units; ++ranks) {
      for (int chunks = 1; chunks * ranks <= units; ++chunks) {
        const std::vector<int> stages = Partition(costs, Place(Placement::kV, ranks, chunks));
        ASSERT_EQ(std::reduce(stages.begin(), stages.end()), units);
        ASSERT_GE(std::ranges::min(stages), 1);
      }
    }
  }
}

TEST(Partition, OfTaperedCostsGivesTheLastStagesLess) {
  const std::vector<int> stages =
      Partition(Tapered(std::vector(1000, 1.0)), Place(Placement::kLooped, 10, 1));
  EXPECT_NEAR(stages.front(), stages[5], 1);
  EXPECT_NEAR(stages.back(), stages.front() / 1.26, 2);
}

TEST(Partition, GivesAHeavyHeadAStageOfItsOwn) {
  EXPECT_EQ(Partition(std::vector{1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 3.0}, std::vector{0, 1, 2}),
            (std::vector{3, 3, 1}));
}

class TwoRanks : public testing::Test {
 protected:
  proto::Plan Named(const std::string& schedule) const {
    return PlanTraining(chain_, machines_, Keys("schedule: '" + schedule + "'"), 3);
  }
  // Each rank's actions are words such as "F0.2": the kind, the stage and the micro-batch.
  proto::Plan Written(std::initializer_list<std::string> ranks, int microbatches) const {
    std::string text = "stages { rank: 0 } stages { rank: 1 }";
    for (const std::string& words : ranks) {
      text += " ranks {";
      std::istringstream stream(words);
      for (std::string word; stream >> word;) {
        text += fmt::format(" actions {{ kind: {} stage: {} microbatch: {} }}",
                            word.substr(0, word.size() - 3), word[word.size() - 3], word.back());
      }
      text += " }";
    }
    return Read(text, microbatches);
  }
  proto::Plan Read(const std::string& text, int microbatches) const {
    proto::PipelineConfig keys;
    keys.set_plan(folder_ / "plan.txtpb");
    WriteFile(keys.plan(), text);
    return PlanTraining(chain_, machines_, keys, microbatches);
  }

  SearchRandom random_;
  const Chain chain_ = RandomChain(9, random_);
  const Machines machines_ = RandomMachines(2, random_);
  TempFolder folder_;
};

TEST_F(TwoRanks, APlanFileReadsBackAsThePlan) {
  for (const char* schedule : {"auto", "zb_v", "gpipe"}) {
    const proto::Plan plan = Named(schedule);
    EXPECT_EQ(Read(PlanFileText(plan), 3).SerializeAsString(), plan.SerializeAsString());
  }
}

TEST_F(TwoRanks, AWrongPlanIsRefusedWithItsFault) {
  const auto refused = [&](const char* first, const char* second, int count, auto message) {
    EXPECT_THAT(([&] { Written({first, second}, count); }), ThrowsMessage<UserError>(message));
  };
  EXPECT_EQ(Written({"F0.0 B0.0 W0.0", "F1.0 BW1.0"}, 1).schedule(), "hand-written");
  refused("F0.0 B0.0", "F1.0 BW1.0", 1, HasSubstr("W of stage 0, micro-batch 0 is missing"));
  refused("F0.0 BW0.0 W0.0", "F1.0 BW1.0", 1, HasSubstr("twice"));
  refused("F0.0 BW0.0 F1.0", "BW1.0", 1, HasSubstr("that stage is on rank 1"));
  refused("F0.0 F0.1 BW0.1 BW0.0", "F1.0 BW1.0 F1.1 BW1.1", 2, HasSubstr("ascending"));
  refused("F0.0 BW0.0 F0.1 BW0.1", "F1.0 F1.1 BW1.0 BW1.1", 2,
          AllOf(HasSubstr("rank 0 is at BW of stage 0, micro-batch 0"),
                HasSubstr("rank 1 is at F of stage 1, micro-batch 1")));
  EXPECT_THAT([&] { Read("format_version: 2", 1); },
              ThrowsMessage<UserError>(HasSubstr("format version 2")));
}

// With two ranks and two chunks, activations and gradients share each direction of one link.
TEST_F(TwoRanks, TheValidatorCatchesSwappedMessagesAndReusedSlots) {
  const proto::Plan good = Named("interleaved");
  const auto nth = [](proto::Plan& plan, Action::Kind kind, int count) {
    auto& actions = *plan.mutable_ranks(0)->mutable_actions();
    return std::ranges::find_if(actions, [&](auto& one) { return one.kind() == kind && !count--; });
  };
  proto::Plan swapped = good;
  std::iter_swap(nth(swapped, Action::RECV, 0), nth(swapped, Action::RECV, 1));
  EXPECT_THAT(FindPlanFault(swapped, 9), Optional(HasSubstr("in the same order")));

  proto::Plan reused = good;
  nth(reused, Action::F, 1)->set_activation_slot(nth(reused, Action::F, 0)->activation_slot());
  EXPECT_THAT(FindPlanFault(reused, 9), Optional(HasSubstr("slot")));

  // A buffered send would hide this: rank 0 posts a receive ahead of the send that it answers.
  proto::Plan early = good;
  for (Action& action : *early.mutable_ranks(0)->mutable_actions()) action.clear_with_next();
  const auto receive = nth(early, Action::RECV, 0);
  std::rotate(early.mutable_ranks(0)->mutable_actions()->begin(), receive, receive + 1);
  EXPECT_THAT(FindPlanFault(early, 9), Optional(HasSubstr("deadlock")));
}

class ThreeReplicas : public testing::Test {
 protected:
  ThreeReplicas() {
    machines_.replicas = 3;
    plan_ = PlanTraining(chain_, machines_, Keys("schedule: '1f1b' partition: [6, 0]"), 3);
  }
  Actions& actions() { return *plan_.mutable_ranks(0)->mutable_actions(); }
  Fault fault() const { return FindPlanFault(plan_, 9); }

  SearchRandom random_;
  const Chain chain_ = RandomChain(9, random_, 3);
  Machines machines_ = {.ranks = 2, .between_replicas = {.seconds_per_byte = 1}};
  proto::Plan plan_;
};

TEST_F(ThreeReplicas, AnExchangeInWhichAllSendFirstIsRefusedAsADeadlock) {
  ASSERT_EQ(fault(), std::nullopt);
  const proto::Plan good = plan_;
  for (Action& action : actions()) action.clear_with_next();
  EXPECT_THAT(fault(), Optional(AllOf(HasSubstr("deadlock"), HasSubstr("replica's gradients"))));
  plan_ = good;
  plan_.mutable_ranks(0)->mutable_after_update(0)->clear_with_next();
  EXPECT_THAT(fault(), Optional(AllOf(HasSubstr("deadlock"), HasSubstr("replica's new weights"))));
}

TEST_F(ThreeReplicas, AnExchangeThatIsEarlyOrMissingIsRefused) {
  const proto::Plan good = plan_;
  const auto first = std::ranges::find_if(actions(), IsBetweenReplicas);
  std::rotate(actions().begin(), first, first + 4);
  EXPECT_THAT(fault(), Optional(HasSubstr("before that gradient is whole")));
  plan_ = good;
  plan_.mutable_ranks(1)->clear_after_tied_sum();
  EXPECT_THAT(fault(), Optional(HasSubstr("rank 1 never sends a replica's gradients of stage 1")));
}

// Rank 0's 384 bytes and rank 1's 192 go to the other replicas in thirds, at a second a byte. The
// shared table's gradients wait behind rank 0's in its one queue, and rank 1's wait for those.
TEST_F(ThreeReplicas, TheExchangeIsTimedInTheQueueThatItShares) {
  EXPECT_NEAR(BreakDown(chain_, machines_, plan_).replica_seconds, 256 + 128 + 256, 1e-6);
}

TEST_F(TwoRanks, APlanFileWithASplitHeadReadsBackAsThePlan) {
  Chain chain = RandomChain(9, random_, 4);
  chain.lead = 1;
  const proto::Plan plan =
      PlanTraining(chain, machines_, Keys("partition: [0, 4, 0, 0] head_slices: [1, 2, 1]"), 3);
  proto::Plan file;
  MergeText(PlanFileText(plan), "the plan", file);
  EXPECT_EQ(CompletePlan(file, "", chain, machines_, {}, 3).SerializeAsString(),
            plan.SerializeAsString());
}

TEST_F(TwoRanks, ATraceHasASliceForEachTaskAndArrowsThatEndInSlices) {
  const proto::Plan plan = Named("zb_v");
  const std::array steps = {PredictedStep(chain_, machines_, plan)};
  WriteTrace(folder_ / "trace.json", plan, steps);
  const auto trace = nlohmann::json::parse(ReadFile(folder_ / "trace.json", 1 << 20));
  std::map<int, std::vector<Span>> slices;
  std::map<int, std::string> arrows;
  for (const auto& event : trace.at("traceEvents")) {
    ASSERT_TRUE(event.at("name").is_string() && event.at("pid").is_number_integer());
    const std::string phase = event.at("ph");
    if (phase == "M") continue;
    std::vector<Span>& own = slices[event.at("tid")];
    const double time = event.at("ts");
    if (phase == "X") {
      EXPECT_TRUE(own.empty() || own.back().end <= time);
      own.push_back({time, time + event.at("dur").get<double>()});
      continue;
    }
    arrows[event.at("id")] += phase;
    EXPECT_TRUE(std::ranges::any_of(own, [&](Span s) { return s.start < time && time < s.end; }));
  }
  // Each rank has F, B and W of two stages for three micro-batches, and the optimizer.
  EXPECT_THAT(slices, testing::ElementsAre(testing::Pair(1, testing::SizeIs(19)),
                                           testing::Pair(2, testing::SizeIs(19))));
  EXPECT_THAT(arrows, AllOf(testing::SizeIs(12), testing::Each(testing::Pair(testing::_, "sf"))));
}

TEST(Drawing, ShowsEachTaskAtItsTime) {
  const IdealSchedule result = ScheduleIdeal({proto::PipelineConfig::ONE_F_ONE_B, 2, 2});
  EXPECT_THAT(DrawOrder(result.pipeline, result.order, {}),
              testing::StartsWith("rank 0 F0-F1-......D0----...D1----\n"
                                  "rank 1 ...F0-D0----F1-D1----......\n"));
}

}  // namespace
}  // namespace deeppipe
