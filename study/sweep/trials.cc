#include "study/sweep/trials.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "model/config.h"
#include "runtime/io/text_proto.h"
#include "store/stored_config.h"

namespace deeppipe {
namespace {

double LossOf(const proto::TrialResult& result) {
  return result.has_valid_nll() ? result.valid_nll() : std::numeric_limits<double>::infinity();
}

// It has the defaults written out, so a release with other defaults gives another key. Files count
// by their contents, so a study may be moved.
std::string KeyOf(const Point& point, const Trial& trial) {
  proto::Config config = ConfigOf(point, trial);
  const std::string precision = config.train().precision();
  config = ConfigToStore(config, SpecOf(config));
  config.mutable_train()->clear_init_from();
  config.mutable_pipeline()->clear_plan();
  return deeppipe::KeyOf(
      fmt::format("{}\n{}\n{}\n{}", point.inputs, point.ranks_used(), precision, ToText(config)));
}

// The next step of the same ratio, beyond the edge at which the best rate lies.
double RateBeyond(const Point& point, double best) {
  const std::vector<Rated> rates = RatesOf(point);
  const double neighbour = best == rates.front().lr ? rates[1].lr : rates[rates.size() - 2].lr;
  return std::strtod(fmt::format("{:.3g}", best * best / neighbour).c_str(), nullptr);
}

}  // namespace

bool Rated::diverged() const { return std::isinf(mean); }

const proto::TrialResult& Rated::first() const {
  const std::optional<proto::TrialResult>& result = trials.front()->result;
  return result ? *result : proto::TrialResult::default_instance();
}

double Rated::MeanOf(FunctionRef<double(const proto::TrialResult&)> figure) const {
  double sum = 0;
  for (const Trial* trial : trials) sum += trial->result ? figure(*trial->result) : 0;
  return sum / static_cast<double>(trials.size());
}

std::vector<Rated> RatesOf(const Point& point) {
  std::map<double, std::vector<const Trial*>> by_rate;
  for (const Trial& trial : point.trials) by_rate[trial.lr].push_back(&trial);
  std::vector<Rated> rates;
  for (const auto& [lr, trials] : by_rate) {
    std::vector<double> losses;
    for (const Trial* trial : trials) {
      if (trial->result) losses.push_back(LossOf(*trial->result));
    }
    if (losses.size() < trials.size()) continue;
    rates.push_back({lr, trials, 0, std::ranges::min(losses), std::ranges::max(losses)});
    rates.back().mean = rates.back().MeanOf(&LossOf);
  }
  return rates;
}

std::optional<Rated> BestOf(const Point& point) {
  const std::vector<Rated> rates = RatesOf(point);
  if (rates.empty()) return std::nullopt;
  return std::ranges::min(rates, {}, &Rated::mean);
}

bool IsBestAtEdge(const Point& point) {
  const std::vector<Rated> rates = RatesOf(point);
  const auto best = std::ranges::min_element(rates, {}, &Rated::mean);
  return rates.size() > 1 && (best == rates.begin() || best + 1 == rates.end());
}

bool IsSettled(const Point& point) {
  return !point.trials.empty() && std::ranges::all_of(point.trials, [](const Trial& trial) {
    return trial.result.has_value();
  });
}

int ListedTrials(const SweepPoints& swept, const Point& point) {
  return (point.tutor ? 1 : std::max(1, swept.sweep.lr_size())) *
         std::max(1, swept.sweep.seed_size());
}

void ListTrials(const SweepPoints& swept, Point& point, FunctionRef<void(Trial&)> load) {
  const proto::Sweep& sweep = swept.sweep;
  point.trials.clear();
  if (!swept.trains() || (swept.simulates() && !point.result)) return;
  const auto add = [&](double lr) {
    for (int i = 0; i < std::max(1, sweep.seed_size()); ++i) {
      Trial trial = {lr, sweep.seed().empty() ? point.config.train().seed() : sweep.seed(i)};
      trial.key = KeyOf(point, trial);
      load(point.trials.emplace_back(std::move(trial)));
    }
  };
  if (point.tutor) {
    const Point& tutor = swept.points[*point.tutor];
    if (const std::optional<Rated> best = BestOf(tutor); best && IsSettled(tutor)) add(best->lr);
    return;
  }
  for (const double lr : sweep.lr()) add(lr);
  if (sweep.lr().empty()) add(point.config.optimizer().lr());
  for (int extra = 0; extra < sweep.extra_rates() && IsSettled(point); ++extra) {
    const std::optional<Rated> best = BestOf(point);
    if (!best || !IsBestAtEdge(point)) return;
    const double next = RateBeyond(point, best->lr);
    if (!std::isnormal(next) || std::ranges::count(point.trials, next, &Trial::lr) > 0) return;
    add(next);
  }
}

proto::Config ConfigOf(const Point& point, const Trial& trial) {
  proto::Config config = point.config_used();
  config.mutable_optimizer()->set_lr(trial.lr);
  config.mutable_train()->set_seed(trial.seed);
  return config;
}

}  // namespace deeppipe
