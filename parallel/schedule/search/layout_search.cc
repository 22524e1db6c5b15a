#include "parallel/schedule/search/layout_search.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "parallel/plan/lowering.h"
#include "parallel/schedule/memory.h"
#include "parallel/schedule/partition.h"
#include "parallel/schedule/schedules.h"
#include "parallel/schedule/search/caps.h"
#include "parallel/schedule/search/order_search.h"
#include "parallel/simulate/order_timing.h"
#include "parallel/simulate/simulator.h"
#include "parallel/simulate/step_cost.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

// The share of the step that is worth paying to save 1F1B's activations once over.
constexpr double kMemoryPrice = 0.02;
constexpr size_t kFinalists = 3;

struct Choice {
  Layout layout;
  double in_flight = 1;  // The most to hold, as a multiple of 1F1B's peak.
  int first_split = 0;
  // By rank, what its caps must leave free because an earlier plan took that much too much.
  std::vector<int64_t> margins;
};

struct Candidate {
  Choice choice;
  std::unique_ptr<OrderSearch> search;
  double extra_seconds = 0;  // Of the step, beyond the makespan over ideal links.
  double footprint = 0;      // Its peak in flight, as a multiple of 1F1B's.
  double weighed_at = -1;    // The makespan when its plan was last simulated.

  double score() const {
    return (search->makespan() + extra_seconds) * (1 + kMemoryPrice * footprint);
  }
};

// In tasks tried, each of which takes about a microsecond. A large pipeline gets a fixed number of
// trials, so that the time to plan it grows in proportion to its size.
int64_t WorkFor(int64_t ranks_times_microbatches) {
  return std::max(std::clamp<int64_t>(600 * ranks_times_microbatches, 300'000, 1'200'000),
                  75 * ranks_times_microbatches);
}

// A rank moves one message at a time, so no order is shorter than the busiest rank's messages.
double QueueSeconds(const Pipeline& pipeline) {
  std::vector<double> seconds(pipeline.ranks);
  for (int stage = 0; stage + 1 < pipeline.stage_count(); ++stage) {
    for (const int end : {stage, stage + 1}) {
      seconds[pipeline.stages[end].rank] +=
          pipeline.stages[stage].link_forward + pipeline.stages[stage].link_back;
    }
  }
  return pipeline.microbatches * std::ranges::max(seconds);
}

double LeastSeconds(const Pipeline& pipeline, bool split) {
  return std::max(LowerBound(pipeline, split), QueueSeconds(pipeline));
}

// A guess at the step when micro-batches come in runs, of which a rank can hold `held` on their
// way. They move at the pace of the run's slowest, which leaves little slack for a chunk's slowest
// stage.
double SecondsInRuns(const Pipeline& pipeline, bool split, double held) {
  constexpr double kHeldShare = 0.75;  // Of the path, on the fullest rank.
  double slowest_stages = 0;
  for (int first = 0; first < pipeline.stage_count(); first += pipeline.ranks) {
    double slowest = 0;
    for (const StageCost& stage : std::span(pipeline.stages).subspan(first, pipeline.ranks)) {
      slowest = std::max(slowest, stage.forward + stage.backward);
    }
    slowest_stages += slowest;
  }
  const double path = PathSeconds(pipeline, split);
  const double chunk_path = path * pipeline.ranks / pipeline.stage_count();
  return pipeline.microbatches * std::max(slowest_stages, kHeldShare * path / held) +
         chunk_path / 2;
}

class LayoutSearch {
 public:
  LayoutSearch(const Chain& chain, const Machines& machines, const Constraints& constraints,
               int microbatches)
      : chain_(chain),
        machines_(machines),
        constraints_(constraints),
        microbatches_(microbatches),
        work_left_(WorkFor(int64_t{machines.ranks} * microbatches)) {}

  proto::Plan Run() && {
    if (!StateMightFit()) return FrugalPlan(chain_, machines_, constraints_, microbatches_);
    ForEachLayout(NamedChunks(), [&](const Constraints& constraints, Placement placement) {
      TryNamed(constraints, placement);
    });
    named_seconds_ = best_seconds_;
    TryLayouts();
    Weigh();
    TryTapers();
    Weigh();
    VaryFinalists();
    Weigh();
    MoveBoundaries();
    for (const Candidate& finalist : pool_) {
      constexpr int64_t kMaxTrials = 200;
      const int64_t trials = work_left_ / std::ssize(pool_) / finalist.search->work_per_trial();
      finalist.search->Improve(static_cast<int>(std::clamp<int64_t>(trials, 0, kMaxTrials)));
    }
    Weigh();
    return best_ ? *std::move(best_) : FrugalPlan(chain_, machines_, constraints_, microbatches_);
  }

  StepOutlook Outlook() {
    StepOutlook outlook = {kForever, kForever};
    if (!StateMightFit()) return outlook;
    for (const auto& [promise, choice] : PromisingChoices()) {
      const Pipeline pipeline = PipelineOf(choice.layout);
      const double optimizer = OptimizerSeconds(chain_, pipeline);
      const double least = LeastSeconds(pipeline, choice.first_split < microbatches_) +
                           ClosingSeconds(machines_, pipeline) / 2;
      outlook = {std::min(outlook.least_seconds, least + optimizer),
                 std::min(outlook.likely_seconds, promise + optimizer)};
    }
    return outlook;
  }

 private:
  bool StateMightFit() const {
    double spare = 0;
    for (const int64_t bytes : machines_.memory_bytes) spare += static_cast<double>(bytes);
    for (const Unit& unit : chain_.units) spare -= static_cast<double>(unit.state_bytes);
    return machines_.memory_bytes.empty() || spare >= 0;
  }

  int MaxChunks() const {
    const int64_t cells = int64_t{machines_.ranks} * microbatches_;
    return static_cast<int>(
        std::min(std::ssize(chain_.units) / machines_.ranks, kMaxStageMicrobatches / cells));
  }

  std::vector<int> NamedChunks() const {
    if (constraints_.chunks) return {*constraints_.chunks};
    std::vector<int> counts;
    for (int n = 1; n <= std::min(MaxChunks(), kMaxNamedChunks); ++n) counts.push_back(n);
    return counts;
  }

  // The bubble is about ranks / (chunks * micro-batches). Under 1%, more chunks gain little.
  std::vector<int> SearchedChunks() const {
    if (constraints_.chunks) return {*constraints_.chunks};
    if (machines_.ranks == 1) return {1};
    const int useful = std::max(2, 100 * machines_.ranks / microbatches_);
    std::vector<int> counts = {1, 2, 3, 4, 6, 8, 16};
    std::erase_if(counts, [&](int count) { return count > std::min(MaxChunks(), useful); });
    return counts;
  }

  template <typename Visit>
  void ForEachLayout(const std::vector<int>& counts, Visit visit) {
    for (const bool recompute : {false, true}) {
      if (constraints_.recompute.value_or(recompute) != recompute) continue;
      for (const int chunks : counts) {
        const Constraints constraints = {
            .chunks = chunks, .units = constraints_.units, .recompute = recompute};
        visit(constraints, Placement::kLooped);
        if (chunks > 1) visit(constraints, Placement::kV);
      }
    }
  }

  Pipeline PipelineOf(const Layout& layout) const {
    return MakePipeline(chain_, machines_, layout, microbatches_);
  }

  // No order can do without the micro-batches that wait for the end of their run.
  static double Footprint(const Pipeline& pipeline, const Order& order) {
    return 1.0 * PeakChunks(order) / pipeline.stage_count() -
           (pipeline.run_length - 1.0) / pipeline.ranks;
  }

  // Keeps the plan if it is the best so far. Returns its step, which is endless if it does not fit.
  double Consider(const Pipeline& pipeline, const Order& order, Schedule schedule) {
    proto::Plan plan = Lower(pipeline, order, WordOf(schedule));
    if (!Fits(chain_, machines_, plan)) return kForever;
    const double seconds = TimeStep(chain_, machines_, plan).end;
    const double score = seconds * (1 + kMemoryPrice * Footprint(pipeline, order));
    const bool better = named_seconds_ ? seconds <= *named_seconds_ && score < best_score_
                                       : seconds < best_seconds_ * (1 - 1e-9);
    if (better) {
      best_ = std::move(plan);
      best_seconds_ = seconds;
      best_score_ = score;
    }
    return seconds;
  }

  // Making a plan is slow, so cheap bounds go first.
  void TryNamed(const Constraints& constraints, Placement placement) {
    const Layout layout = BalancedLayout(chain_, constraints, machines_.ranks, placement);
    const Pipeline pipeline = PipelineOf(layout);
    const double optimizer = OptimizerSeconds(chain_, pipeline);
    const std::vector<int64_t> spare = SpareBytes(chain_, machines_, layout);
    const auto hopeless = [&](double makespan) {
      return makespan + optimizer >= best_seconds_ * (1 - 1e-9);
    };
    for (const Schedule schedule : NamedSchedules()) {
      if (PlacementOf(schedule) != placement || !AllowsChunks(schedule, *constraints.chunks))
        continue;
      // These two are one order, whose name depends on its chunks.
      if (schedule == (*constraints.chunks == 1 ? proto::PipelineConfig::INTERLEAVED
                                                : proto::PipelineConfig::ONE_F_ONE_B)) {
        continue;
      }
      // Chunks buy GPipe little, and it would hold every micro-batch for that.
      if (schedule == proto::PipelineConfig::GPIPE && *constraints.chunks > 1 &&
          !constraints_.chunks) {
        continue;
      }
      if (hopeless(LeastSeconds(pipeline, !layout.recompute))) return;
      const Order order = NamedOrder(schedule, pipeline);
      if (MightFit(pipeline, order, spare) && !hopeless(TimeOrder(pipeline, order).makespan)) {
        Consider(pipeline, order, schedule);
      }
    }
  }

  // Gives up balance of time for balance of memory only as far as it must.
  std::optional<Layout> FittingLayout(const Constraints& constraints, Placement placement) const {
    for (const double memory_share : kMemoryShares) {
      Layout layout = BalancedLayout(chain_, constraints, machines_.ranks, placement, memory_share);
      if (MightFit(PipelineOf(layout), SpareBytes(chain_, machines_, layout))) return layout;
    }
    return std::nullopt;
  }

  // A guess at the step, from its bound and from how much of a full pipeline the memory holds.
  // Chunks count against it a little, since they cost messages, and the search more work.
  double Promise(const Choice& choice) const {
    constexpr double kChunkPrice = 0.003;
    const Pipeline pipeline = PipelineOf(choice.layout);
    const bool split = choice.first_split < microbatches_;
    const std::vector<Caps> caps =
        ChooseCaps(pipeline, SpareBytes(chain_, machines_, choice.layout), 1, split);
    const double chunks = 1.0 * pipeline.stage_count() / pipeline.ranks;
    const double held = std::ranges::min(caps, {}, &Caps::activations).activations / chunks -
                        (pipeline.run_length - 1);
    const double path = MeanPathSeconds(pipeline, split);
    // With several chunks, a rank holds a micro-batch for about half of its path.
    const double by_memory = microbatches_ * path / held * (chunks + 1) / (2 * chunks);
    const double in_runs = pipeline.run_length > 1 ? SecondsInRuns(pipeline, split, held) : 0;
    // A message needs both its ranks free, so their queues are full at about half their rate.
    return (std::max(
                {LowerBound(pipeline, split), 2 * QueueSeconds(pipeline), by_memory, in_runs}) +
            ClosingSeconds(machines_, pipeline)) *
           (1 + kChunkPrice * chunks);
  }

  // The most promising go first, in case the work runs out.
  std::vector<std::pair<double, Choice>> PromisingChoices() {
    std::vector<std::pair<double, Choice>> choices;
    ForEachLayout(SearchedChunks(), [&](const Constraints& constraints, Placement placement) {
      const std::optional<Layout> layout = FittingLayout(constraints, placement);
      for (const int first_split : {microbatches_, 0}) {
        if (!layout || (layout->recompute && first_split == 0)) continue;
        const Choice choice = {.layout = *layout, .first_split = first_split};
        choices.emplace_back(Promise(choice), choice);
      }
    });
    std::ranges::stable_sort(choices, {}, &std::pair<double, Choice>::first);
    return choices;
  }

  void TryLayouts() {
    const int64_t floor = work_left_ / 3;
    for (const auto& [promise, choice] : PromisingChoices()) {
      if (work_left_ > floor) Add(choice, 2);
    }
  }

  // Starts a search, unless its bound rules it out. Returns whether it is the best so far.
  bool Add(const Choice& choice, int trials, const Order* start = nullptr) {
    const Pipeline pipeline = PipelineOf(choice.layout);
    const bool split = choice.first_split < microbatches_;
    const double optimizer = OptimizerSeconds(chain_, pipeline);
    const double bound = LeastSeconds(pipeline, split) + optimizer;
    if (bound > named_seconds_.value_or(kForever) ||
        (pool_.size() >= kFinalists && bound > pool_[kFinalists - 1].score())) {
      return false;
    }
    std::vector<int64_t> spare = SpareBytes(chain_, machines_, choice.layout);
    for (size_t rank = 0; rank < choice.margins.size(); ++rank) spare[rank] -= choice.margins[rank];
    const std::vector<Caps> caps = ChooseCaps(pipeline, spare, choice.in_flight, split);
    Candidate candidate{.choice = choice,
                        .search = std::make_unique<OrderSearch>(pipeline, caps, choice.first_split),
                        .extra_seconds = optimizer + ClosingSeconds(machines_, pipeline)};
    if (start != nullptr) work_left_ -= candidate.search->Offer(*start);
    work_left_ -= candidate.search->Improve(trials);
    candidate.footprint = Footprint(pipeline, candidate.search->order());
    const auto place = std::ranges::upper_bound(pool_, candidate.score(), {}, &Candidate::score);
    const bool best = place == pool_.begin();
    pool_.insert(place, std::move(candidate));
    // The spares stand in for finalists whose plans turn out slow or too large.
    if (pool_.size() > 3 * kFinalists) pool_.pop_back();
    return best;
  }

  // Caps only guess at what messages and graphs will take. So an order that turns out too large is
  // searched for again, with less room where it overflowed. That work is beside the usual amount.
  void TryWithLess(const Candidate& too_large, const Order& order) {
    Choice choice = too_large.choice;
    const std::vector<RankMemory> memory =
        PlannedMemory(chain_, Lower(too_large.search->pipeline(), order, ""));
    choice.margins.resize(machines_.ranks);
    for (int rank = 0; rank < machines_.ranks; ++rank) {
      // The next order will differ a little on every rank.
      const int64_t aim = machines_.memory_bytes[rank] - machines_.memory_bytes[rank] / 100;
      choice.margins[rank] += std::max<int64_t>(0, memory[rank].total() - aim);
    }
    const int64_t work_left = work_left_;
    Add(choice, 2);
    work_left_ = work_left;
  }

  // Simulates the plans of the best candidates, with real links and slots, and keeps the finalists.
  void Weigh() {
    const auto stale = [](const Candidate& one) {
      return one.weighed_at != one.search->makespan();
    };
    while (true) {
      std::ranges::stable_sort(pool_, {}, &Candidate::score);
      const auto end = pool_.begin() + std::min<std::ptrdiff_t>(kFinalists, std::ssize(pool_));
      const auto next = std::find_if(pool_.begin(), end, stale);
      if (next == end) {
        pool_.erase(end, pool_.end());
        break;
      }
      const Order order = next->search->order();
      next->weighed_at = next->search->makespan();
      next->extra_seconds =
          Consider(next->search->pipeline(), order, kAutoSchedule) - next->weighed_at;
      next->footprint = Footprint(next->search->pipeline(), order);
      work_left_ -= 3 * next->search->work_per_trial();
      if (next->extra_seconds == kForever && repairs_left_-- > 0) TryWithLess(*next, order);
    }
    std::erase_if(pool_, [](const Candidate& one) { return one.extra_seconds == kForever; });
  }

  // When one micro-batch's path is much of the step, the forward passes are a wave that has passed
  // most stages before the backward ones come. Only the last stages have both at once, so they set
  // the pace, and it pays to give them less.
  void TryTapers() {
    constexpr double kLongPath = 0.4;
    if (pool_.empty() || !constraints_.units.empty()) return;
    const OrderSearch& best = *pool_.front().search;
    if (PathSeconds(best.pipeline(), true) < kLongPath * best.makespan()) return;
    std::vector<Choice> choices = {pool_.front().choice};
    if (!constraints_.chunks && best.pipeline().stage_count() > machines_.ranks) {
      choices.push_back(choices.front());
      choices.back().layout.stage_ranks = Place(Placement::kLooped, machines_.ranks, 1);
    }
    // This work is beside the usual amount.
    const int64_t work_left = work_left_;
    for (Choice& choice : choices) {
      Layout& layout = choice.layout;
      layout.units = Partition(Tapered(UnitSeconds(chain_, layout.recompute)), layout.stage_ranks);
      if (MightFit(PipelineOf(layout), SpareBytes(chain_, machines_, layout))) Add(choice, 2);
    }
    work_left_ = work_left;
  }

  // Tries other amounts in flight, and splitting only the last backwards, where a split shortens
  // the drain. Elsewhere it can only cost.
  void VaryFinalists() {
    std::vector<std::pair<Choice, Order>> finalists;
    for (const Candidate& one : pool_) finalists.emplace_back(one.choice, one.search->order());
    const int64_t floor = std::max<int64_t>(0, work_left_ / 3);
    for (const auto& [choice, order] : finalists) {
      Choice varied = choice;
      for (const int tail : {1, machines_.ranks}) {
        if (choice.layout.recompute || tail >= microbatches_ || work_left_ < floor) continue;
        const Choice tailed = {.layout = choice.layout,
                               .first_split = microbatches_ - tail,
                               .margins = choice.margins};
        if (Add(tailed, 2, &order)) varied = tailed;
      }
      for (const double in_flight : {0.75, 1.5, 0.625, 0.875, 1.125, 2.0}) {
        varied.in_flight = in_flight;
        if (work_left_ > floor) Add(varied, 3, &order);
      }
    }
  }

  // Equal loads are not always best: a light first stage, for one, shortens the fill.
  void MoveBoundaries() {
    if (pool_.empty() || !constraints_.units.empty()) return;
    const int64_t floor = std::max<int64_t>(0, work_left_ / 2);
    std::set<std::vector<int>> tried = {pool_.front().choice.layout.units};
    const int stages = pool_.front().search->pipeline().stage_count();
    for (int move = 0, misses = 0; misses < 2 * stages && work_left_ > floor; ++move, ++misses) {
      Choice moved = pool_.front().choice;
      std::vector<int>& units = moved.layout.units;
      const int from = move / 2 % stages;
      const int to = from + (move % 2 == 0 ? 1 : -1);
      if (to < 0 || to == stages || units[from] == 1) continue;
      --units[from];
      ++units[to];
      if (!tried.insert(units).second) continue;
      const Order order = pool_.front().search->order();
      work_left_ -= std::ssize(chain_.units);
      if (Add(moved, 1, &order)) misses = 0;
    }
  }

  const Chain& chain_;
  const Machines& machines_;
  const Constraints& constraints_;
  int microbatches_;
  int64_t work_left_;
  int repairs_left_ = 4;
  std::vector<Candidate> pool_;  // Best first.
  std::optional<proto::Plan> best_;
  double best_seconds_ = kForever;
  double best_score_ = kForever;
  std::optional<double> named_seconds_;  // Of the fastest named schedule, once all are tried.
};

}  // namespace

proto::Plan SearchPlan(const Chain& chain, const Machines& machines, const Constraints& constraints,
                       int microbatches) {
  return LayoutSearch(chain, machines, constraints, microbatches).Run();
}

StepOutlook OutlookOf(const Chain& chain, const Machines& machines,
                      const proto::PipelineConfig& pipeline, int microbatches) {
  const Constraints constraints =
      ReadConstraints(pipeline, chain.shape(), machines.ranks, microbatches);
  return LayoutSearch(chain, machines, constraints, microbatches).Outlook();
}

}  // namespace deeppipe
