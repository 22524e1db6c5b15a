#include "study/study.h"

#include <chrono>
#include <set>

#include "engine/messages.h"
#include "model/config.h"
#include "runtime/io/files.h"
#include "runtime/io/folder_lock.h"
#include "study/forecast/forecast_report.h"
#include "study/report/publish.h"
#include "study/sweep/point_runner.h"
#include "study/sweep/trial_runner.h"
#include "study/sweep/trials.h"

namespace deeppipe {
namespace {

using Clock = std::chrono::steady_clock;

std::string Outcome(const proto::PointResult& result) {
  if (!result.has_simulated()) return result.fits() ? "refused: " + result.note() : "does not fit";
  const std::string simulated = "simulated " + FormatSeconds(result.simulated().step_seconds());
  if (!result.has_measured()) return simulated;
  return simulated + ", measured " + FormatSeconds(result.measured().step_seconds());
}

std::string Outcome(const proto::TrialResult& result) {
  if (!result.has_valid_nll()) return "diverged";
  return fmt::format("validation loss {:.3f} after {}", result.valid_nll(),
                     FormatSeconds(result.seconds()));
}

std::string NameOf(const SweepPoints& swept, const Point& point) {
  return fmt::format("{}: {} {}, {}", swept.sweep.name(), swept.x_name, point.x, point.series);
}

// One process's way through a study. Another may be at the same point or trial, and so each is done
// under a lock.
class StudyPart {
 public:
  StudyPart(World& world, const StudyRequest& request, StudyPoints& listed)
      : world_(world),
        request_(request),
        listed_(listed),
        out_(absolute(request.out)),
        launcher_(world),
        points_(launcher_, listed.study, out_),
        trials_(launcher_, listed.study, out_) {}

  int Run() {
    RequireRoomForReport(out_, listed_);
    out_.Load(listed_);
    CreateOutputFolder(out_.path() / "points");
    for (SweepPoints& swept : listed_.sweeps) {
      for (const bool tutored : {false, true}) {
        for (Point& point : swept.points) {
          if (point.tutor.has_value() == tutored) DoShareOf(swept, point);
        }
      }
    }
    Publish(out_, listed_);
    return static_cast<int>(failed_.size());
  }

 private:
  bool TakesNext() { return number_++ % request_.parts == request_.part; }

  void DoShareOf(SweepPoints& swept, Point& point) {
    if (!swept.trains()) {
      if (TakesNext()) Simulate(swept, point);
      return;
    }
    const int listed = ListedTrials(swept, point);
    for (int i = 0; i < listed; ++i) {
      if (!TakesNext()) continue;
      if (point.tutor) DoTrialsFrom(0, swept, swept.points[*point.tutor]);
      Simulate(swept, point);
      out_.Load(swept, point);
      if (i < std::ssize(point.trials)) Train(swept, point, point.trials[i]);
    }
    // Further rates appear once the listed ones are done, and whoever sees them tries them.
    if (!point.tutor) DoTrialsFrom(listed, swept, point);
  }

  void DoTrialsFrom(int first, const SweepPoints& swept, Point& point) {
    if (first == 0) Simulate(swept, point);
    for (int i = first;; ++i) {
      out_.Load(swept, point);
      if (i >= std::ssize(point.trials)) return;
      Train(swept, point, point.trials[i]);
    }
  }

  void Simulate(const SweepPoints& swept, Point& point) {
    if (!swept.simulates() || points_.IsDone(swept, point) || failed_.contains(point.key)) return;
    {
      const FolderLock turn(out_.RunOf(point.key), FolderLock::IfBusy::kWait);
      point.result.reset();
      out_.Load(swept, point);
      if (points_.IsDone(swept, point)) return;
      try {
        points_.Run(swept, point);
        if (point.result) {
          Say(world_, "{}: {}, at {}", NameOf(swept, point), Outcome(*point.result),
              SpecOf(point.config).ShapeText());
        }
      } catch (const std::runtime_error& error) {
        failed_.insert(point.key);
        Warn(world_, "{}: {}", NameOf(swept, point), error.what());
        if (point.result) point.result->set_note(error.what());
      }
      out_.Store(point);
    }
    PublishIfDue();
  }

  // The trial is a copy, since a report lists the point's afresh.
  void Train(const SweepPoints& swept, const Point& point, Trial trial) {
    if (trials_.IsDone(swept, point, trial) || failed_.contains(trial.key)) return;
    const std::string name =
        fmt::format("{}, rate {}, seed {}", NameOf(swept, point), trial.lr, trial.seed);
    {
      const FolderLock turn(out_.RunOf(trial.key), FolderLock::IfBusy::kWait);
      out_.Load(trial);
      if (trials_.IsDone(swept, point, trial)) return;
      try {
        trials_.Run(swept, point, trial);
        if (trial.result) Say(world_, "{}: {}", name, Outcome(*trial.result));
      } catch (const std::runtime_error& error) {
        failed_.insert(trial.key);
        Warn(world_, "{}: {}", name, error.what());
      }
    }
    PublishIfDue();
  }

  // The report has every point, so writing it after each would cost the square of their number.
  void PublishIfDue() {
    constexpr int kWorkPerReport = 20;
    const Clock::time_point start = Clock::now();
    if (start < next_report_) return;
    Publish(out_, listed_);
    next_report_ = Clock::now() + kWorkPerReport * (Clock::now() - start);
  }

  World& world_;
  const StudyRequest& request_;
  StudyPoints& listed_;
  StudyFolder out_;
  Launcher launcher_;
  PointRunner points_;
  TrialRunner trials_;
  int number_ = 0;
  std::set<std::string> failed_;  // Keys.
  Clock::time_point next_report_ = Clock::now() + std::chrono::seconds(5);
};

}  // namespace

int RunStudy(World& world, const StudyRequest& request) {
  StudyPoints listed = ReadStudy(request.config, request.data);
  return StudyPart(world, request, listed).Run();
}

}  // namespace deeppipe
