#include "study/report/rows.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "study/sweep/study_folder.h"

namespace deeppipe {
namespace {

// Marks the fastest of each group of rivals. Returns false if no row has a rival.
bool MarkFastest(std::vector<Row>& rows, bool same_model, bool same_x) {
  std::map<std::tuple<std::string_view, std::string, int>, std::vector<Row*>> groups;
  for (Row& row : rows) {
    if (row.figures == nullptr) continue;
    groups[{row.source, same_model ? ModelOf(row.point) : "", same_x ? row.point.x : 0}].push_back(
        &row);
  }
  std::erase_if(groups, [](const auto& group) { return group.second.size() == 1; });
  for (const auto& [key, rivals] : groups) {
    std::ranges::max(rivals, {}, [](Row* row) {
      return row->figures->tokens_per_second();
    })->fastest = true;
  }
  return !groups.empty();
}

std::vector<Row> CostRows(const SweepPoints& swept) {
  std::vector<Row> rows;
  for (const Point& point : swept.points) {
    if (!point.result) {
      rows.push_back({point, "pending"});
    } else if (!point.result->has_simulated()) {
      rows.push_back({point, point.result->fits() ? "refused" : "does not fit"});
    } else {
      rows.push_back({point, "simulated", &point.result->simulated()});
      if (point.result->has_measured())
        rows.push_back({point, "measured", &point.result->measured()});
    }
  }
  // Models of equal parameters are there to be compared with one another.
  const bool equal = swept.hold() == proto::Sweep::PARAMETERS;
  if (!MarkFastest(rows, true, true) && !MarkFastest(rows, true, false) && equal) {
    MarkFastest(rows, false, false);
  }
  return rows;
}

}  // namespace

const proto::PointResult& Row::result() const {
  return point.result && trial == nullptr ? *point.result : proto::PointResult::default_instance();
}

const proto::TrialResult& Row::trained() const {
  return trial != nullptr && trial->result ? *trial->result
                                           : proto::TrialResult::default_instance();
}

int Row::ranks() const { return trained().has_ranks() ? trained().ranks() : point.ranks_used(); }

int Row::replicas() const {
  return trained().has_replicas() ? trained().replicas()
                                  : point.config_used().pipeline().data_parallel();
}

double Row::flops_per_token() const {
  return result().has_flops_per_token() ? result().flops_per_token() : point.flops_per_token;
}

std::string Row::config_name() const {
  if (trial != nullptr) return trial->result ? StudyFolder::ConfigName(trial->key) : "";
  return result().has_flops_per_token() ? StudyFolder::ConfigName(point.key) : "";
}

std::vector<Row> RowsOf(const SweepPoints& swept) {
  std::vector<Row> rows = swept.simulates() ? CostRows(swept) : std::vector<Row>();
  for (const Point& point : swept.points) {
    if (swept.trains() && point.trials.empty()) rows.push_back({point, "pending"});
    for (const Trial& trial : point.trials) {
      if (trial.result && trial.result->has_valid_nll()) {
        rows.push_back({point, "measured", &trial.result->measured(), &trial});
      } else {
        rows.push_back({point, trial.result ? "diverged" : "pending", nullptr, &trial});
      }
    }
  }
  return rows;
}

std::string ModelOf(const Point& point) { return point.config.model().SerializeAsString(); }

std::optional<DeviceHours> HoursOf(const Point& point) {
  if (!point.result || !point.result->simulated().has_arithmetic_seconds()) return std::nullopt;
  const proto::StepFigures& step = point.result->simulated();
  const double run_steps =
      point.result->has_run_steps() ? point.result->run_steps() : point.run_steps.value_or(0);
  const double steps =
      run_steps > 0 ? run_steps : 1e9 / (step.tokens_per_second() * step.step_seconds());
  const double scale = steps * static_cast<double>(point.devices()) / 3600;
  return DeviceHours{scale * step.arithmetic_seconds(), scale * step.recompute_seconds(),
                     scale * step.bubble_seconds(), scale * step.step_seconds(), run_steps > 0};
}

}  // namespace deeppipe
