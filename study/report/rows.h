// The rows of a study's tables. A point has one for its simulation, one for its timing, and one for
// each of its trials.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "study/sweep/points.h"

namespace deeppipe {

struct Row {
  const Point& point;
  std::string_view source;                      // Of its figures, or why it has none.
  const proto::StepFigures* figures = nullptr;  // Null if it has none.
  const Trial* trial = nullptr;
  bool fastest = false;  // Of its rivals, if it has some.

  // These two are empty messages for a row of the other kind.
  const proto::PointResult& result() const;
  const proto::TrialResult& trained() const;
  int ranks() const;  // 0 if they are not yet known.
  int replicas() const;
  double flops_per_token() const;  // Likewise.
  // Whether it is a trial that had fewer devices than its point asks for.
  bool is_shrunk() const { return int64_t{ranks()} * replicas() < point.devices(); }
  // The file in the study's folder that has its config, if there is one yet.
  std::string config_name() const;
};

std::vector<Row> RowsOf(const SweepPoints& swept);

// Points are compared in speed only if they have the same model.
std::string ModelOf(const Point& point);

// What a point's run would take of all its devices' time, by its simulation. If the study gives the
// run no length, that is for a billion tokens.
struct DeviceHours {
  double arithmetic = 0;
  double recomputation = 0;
  double bubble = 0;
  double total = 0;  // With the optimizer, and the exchanges around it.
  bool of_run = false;
};
std::optional<DeviceHours> HoursOf(const Point& point);

}  // namespace deeppipe
