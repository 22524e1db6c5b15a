#include "study/report/quality_plots.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "study/sweep/trials.h"

namespace deeppipe {
namespace {

using Marks = std::vector<Curve::Mark>;
using MarksOf = FunctionRef<Marks(const Point&, const Rated& best)>;

// Nothing is drawn for a model that has diverged at every rate.
Marks MarksFor(const Point& point, MarksOf marks_of) {
  const std::optional<Rated> best = BestOf(point);
  return best && !best->diverged() ? marks_of(point, *best) : Marks();
}

CurvePanel Filled(CurvePanel panel, std::span<const Series> all, MarksOf marks_of) {
  for (const Series& series : all) {
    Curve& curve = panel.curves.emplace_back(Curve{series.colour, true});
    for (const Point* point : series.points) {
      for (const Curve::Mark& mark : MarksFor(*point, marks_of)) curve.marks.push_back(mark);
    }
  }
  return panel;
}

// A panel each for the first, the middle and the last x that has something to draw.
void AddByPlace(const SweepPoints& swept, std::span<const Series> all, const CurvePanel& blank,
                MarksOf marks_of, Chart& chart) {
  std::set<int> places;
  for (const Point& point : swept.points) {
    if (MarksFor(point, marks_of).size() > 1) places.insert(point.x);
  }
  if (places.empty()) return;
  const int middle = *std::next(places.begin(), std::ssize(places) / 2);
  for (const int x : std::set{*places.begin(), middle, *places.rbegin()}) {
    CurvePanel panel = Filled(blank, all, [&](const Point& point, const Rated& best) {
      return point.x == x ? marks_of(point, best) : Marks();
    });
    panel.title += swept.x_name == "width" ? fmt::format(", width {}", x)
                                           : fmt::format(", {} {}", x, swept.x_name);
    chart.Add(panel);
  }
  chart.EndRow();
}

Marks LossAt(double x, const Rated& rated) { return {{x, rated.mean, rated.low, rated.high}}; }

Marks AgainstRate(const Point& point, const Rated& /*best*/) {
  Marks marks;
  for (const Rated& rated : RatesOf(point)) {
    if (!rated.diverged()) marks.push_back(LossAt(rated.lr, rated).front());
  }
  return marks;
}

Marks WithoutSpans(const Point& /*point*/, const Rated& best) {
  Marks marks;
  for (const proto::TrialResult::Skip& skip : best.first().skips()) {
    if (!skip.has_valid_nll()) continue;
    marks.push_back(
        {(skip.first() + skip.last()) / 2.0, skip.valid_nll() - best.first().valid_nll()});
  }
  return marks;
}

}  // namespace

void AddQuality(const SweepPoints& swept, std::span<const Series> all, Chart& chart) {
  const auto add = [&](const char* title, const std::string& x_name, Scale x_scale,
                       MarksOf marks_of) {
    chart.Add(Filled({title, x_name, x_scale, Scale::kFitted}, all, marks_of));
  };
  constexpr const char* kLoss = "Validation loss, nats";
  add(kLoss, swept.x_name, Scale::kValues,
      [](const Point& point, const Rated& best) { return LossAt(point.x, best); });
  add(kLoss, "arithmetic of the run, FLOP", Scale::kRatios,
      [](const Point& point, const Rated& best) {
        return LossAt(point.flops_per_token * static_cast<double>(best.first().tokens()), best);
      });
  add(kLoss, "measured time of the run, seconds", Scale::kRatios,
      [](const Point&, const Rated& best) {
        return LossAt(best.MeanOf([](const auto& one) { return one.seconds(); }), best);
      });
  add("Source gain, nats", swept.x_name, Scale::kValues, [](const Point& point, const Rated& best) {
    const double gain = best.MeanOf([](const auto& one) { return one.source_gain(); });
    return best.first().has_source_gain() ? Marks{{1.0 * point.x, gain}} : Marks();
  });
  chart.EndRow();
  AddByPlace(swept, all, {"Loss against rate", "learning rate", Scale::kValues, Scale::kFitted},
             &AgainstRate, chart);
  AddByPlace(swept, all,
             {"Loss added by a skip", "middle layer of the skipped span", Scale::kFromZero,
              Scale::kRatios},
             &WithoutSpans, chart);
}

}  // namespace deeppipe
