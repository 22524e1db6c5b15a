#include "parallel/schedule/partition.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace deeppipe {
namespace {

// For each prefix of the chain, the fewest stages of at most `bound` that cover it.
std::vector<int> FewestStages(std::span<const double> sums, double bound) {
  std::vector<int> fewest(sums.size(), 0);
  size_t first = 0;
  for (size_t end = 1; end < sums.size(); ++end) {
    if (sums[end] - sums[first] > bound && end - 1 > first) first = end - 1;
    fewest[end] = fewest[first] + 1;
  }
  return fewest;
}

double LeastBound(std::span<const double> sums, int stages) {
  constexpr int kBisections = 40;
  double low = 0;
  for (size_t i = 1; i < sums.size(); ++i) low = std::max(low, sums[i] - sums[i - 1]);
  double high = sums.back();
  for (int i = 0; i < kBisections; ++i) {
    const double middle = (low + high) / 2;
    (FewestStages(sums, middle).back() <= stages ? high : low) = middle;
  }
  return high;
}

// Stage s is units cuts[s] to cuts[s + 1]. Among the partitions with the lightest heaviest stage,
// each stage takes its share of what is left, from the end, where the heaviest unit usually is.
std::vector<int> EvenCuts(std::span<const double> sums, int stages) {
  const double bound = LeastBound(sums, stages);
  const std::vector<int> fewest = FewestStages(sums, bound);
  std::vector<int> cuts(stages + 1, 0);
  cuts[stages] = static_cast<int>(sums.size()) - 1;
  for (int stage = stages - 1; stage > 0; --stage) {
    const int end = cuts[stage + 1];
    const double target = sums[end] * stage / (stage + 1);
    int cut = end - 1;
    while (cut > stage) {
      const bool nearer = std::abs(sums[cut - 1] - target) < std::abs(sums[cut] - target);
      if (fewest[cut] <= stage && (!nearer || sums[end] - sums[cut - 1] > bound)) break;
      --cut;
    }
    cuts[stage] = cut;
  }
  return cuts;
}

// Evens out the ranks by passing one unit along a run of stages: the first gives one up, the last
// gains one, and those between slide.
class Balancer {
 public:
  Balancer(std::span<const double> sums, std::span<const int> stage_ranks, std::vector<int>& cuts)
      : sums_(sums),
        stage_ranks_(stage_ranks),
        cuts_(cuts),
        loads_(std::ranges::max(stage_ranks) + 1) {
    for (int stage = 0; stage < stages(); ++stage) loads_[stage_ranks[stage]] += Cost(stage);
  }

  void Run() {
    constexpr int64_t kMaxSlides = 4'000'000;
    const int reach = std::min(stages() - 1, static_cast<int>(loads_.size()));
    bool improved = reach > 0;
    for (int64_t slides = 0; improved && slides < kMaxSlides;) {
      improved = false;
      heaviest_ = std::ranges::max(loads_);
      for (int stage = 0; stage < stages() && slides < kMaxSlides; ++stage, slides += 2 * reach) {
        improved |= Shed(stage, 1, reach);
        improved |= Shed(stage, -1, reach);
      }
    }
  }

 private:
  int stages() const { return static_cast<int>(stage_ranks_.size()); }
  double Cost(int stage) const { return sums_[cuts_[stage + 1]] - sums_[cuts_[stage]]; }

  // Ranks count for most. Stages count a little, since uneven ones stall a rank's neighbours.
  double Unevenness(int from, int to) const {
    constexpr double kStageWeight = 0.25;
    const double a = loads_[stage_ranks_[from]];
    const double b = loads_[stage_ranks_[to]];
    return a * a + b * b + kStageWeight * (Cost(from) * Cost(from) + Cost(to) * Cost(to));
  }

  // Hands one unit to a neighbour, and returns the change in unevenness.
  double Hand(int from, int to) {
    const double before = Unevenness(from, to);
    const double held = Cost(from);
    cuts_[std::max(from, to)] += from - to;
    const double moved = held - Cost(from);
    loads_[stage_ranks_[from]] -= moved;
    loads_[stage_ranks_[to]] += moved;
    return Unevenness(from, to) - before;
  }

  bool Shed(int stage, int direction, int reach) {
    if (cuts_[stage + 1] - cuts_[stage] < 2) return false;
    const double tolerance = 1e-9 * heaviest_;
    double change = 0;
    double best_change = -tolerance * heaviest_;
    int best = stage;
    int at = stage;
    for (int step = 0; step < reach && at + direction >= 0 && at + direction < stages(); ++step) {
      change += Hand(at, at + direction);
      const bool within_a_rank = stage_ranks_[at] == stage_ranks_[at + direction];
      const bool overloaded = !within_a_rank && loads_[stage_ranks_[at]] > heaviest_ + tolerance;
      at += direction;
      if (overloaded) break;
      if (change < best_change && loads_[stage_ranks_[at]] <= heaviest_ + tolerance) {
        best_change = change;
        best = at;
      }
    }
    for (; at != best; at -= direction) Hand(at, at - direction);
    return best != stage;
  }

  std::span<const double> sums_;
  std::span<const int> stage_ranks_;
  std::vector<int>& cuts_;
  std::vector<double> loads_;
  double heaviest_ = 0;
};

}  // namespace

std::vector<double> UnitSeconds(const Chain& chain, bool recompute) {
  std::vector<double> seconds;
  seconds.reserve(chain.units.size());
  for (const Unit& unit : chain.units) {
    seconds.push_back(unit.forward_seconds + unit.input_gradient_seconds +
                      unit.weight_gradient_seconds + (recompute ? unit.recompute_seconds : 0));
  }
  return seconds;
}

std::vector<double> Tapered(std::vector<double> costs) {
  // Over this last share of the chain, the surcharge rises evenly from 0 to the same share.
  constexpr double kShare = 0.3;
  const double total = std::reduce(costs.begin(), costs.end());
  double done = 0;
  for (double& cost : costs) {
    done += cost;
    if (total > 0) cost *= 1 + std::max(0.0, done / total - (1 - kShare));
  }
  return costs;
}

std::vector<int> Partition(std::span<const double> costs, std::span<const int> stage_ranks) {
  CHECK(!stage_ranks.empty() && stage_ranks.size() <= costs.size());
  std::vector<double> sums(costs.size() + 1, 0);
  std::partial_sum(costs.begin(), costs.end(), sums.begin() + 1);
  if (sums.back() <= 0) std::iota(sums.begin(), sums.end(), 0);
  std::vector<int> cuts = EvenCuts(sums, static_cast<int>(stage_ranks.size()));
  Balancer(sums, stage_ranks, cuts).Run();
  std::vector<int> units(stage_ranks.size());
  for (size_t stage = 0; stage < units.size(); ++stage)
    units[stage] = cuts[stage + 1] - cuts[stage];
  return units;
}

}  // namespace deeppipe
