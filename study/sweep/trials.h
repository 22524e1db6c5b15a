// Says which trials a point needs, given the results so far, and which of its rates is the best.
#pragma once

#include <optional>
#include <vector>

#include "runtime/function_ref.h"
#include "study/sweep/points.h"

namespace deeppipe {

// A point's trials at one rate. A loss is infinite where a run diverged.
struct Rated {
  double lr = 0;
  std::vector<const Trial*> trials;  // The first seed's comes first.
  double mean = 0;
  double low = 0;
  double high = 0;

  bool diverged() const;
  const proto::TrialResult& first() const;
  double MeanOf(FunctionRef<double(const proto::TrialResult&)> figure) const;
};

// The rates at which every seed has a result, from the lowest.
std::vector<Rated> RatesOf(const Point& point);
std::optional<Rated> BestOf(const Point& point);
// Whether it has several rates, and a better one may lie outside them.
bool IsBestAtEdge(const Point& point);
// Whether it has trials, and each has its result.
bool IsSettled(const Point& point);

// How many trials the sweep's lists give the point. They come first among its trials.
int ListedTrials(const SweepPoints& swept, const Point& point);
// Lists the trials afresh, with the results that `load` finds. There are none until the point's
// simulation, if it has one, has chosen its layout, and its tutor is settled.
void ListTrials(const SweepPoints& swept, Point& point, FunctionRef<void(Trial&)> load);

proto::Config ConfigOf(const Point& point, const Trial& trial);

}  // namespace deeppipe
