// Which histories of a run are called stalled.
#include "train/health/stall_watch.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>

namespace deeppipe {
namespace {

constexpr double kBaseline = 5.6;

struct History {
  std::function<double(int)> nll;
  std::optional<double> source_gain = 1;
  double lr = 1e-3;
  int warmup_steps = 0;
  int steps = 2000;
  int resume_every = 0;
};

// The warnings, by step.
std::map<int, std::string> Warnings(const History& history) {
  proto::Config config;
  config.mutable_optimizer()->set_lr(history.lr);
  config.mutable_optimizer()->set_warmup_steps(history.warmup_steps);
  std::optional<StallWatch> watch(std::in_place, config, kBaseline, proto::StallState());
  std::map<int, std::string> warnings;
  for (int step = 1; step <= history.steps; ++step) {
    const double lr = history.lr * std::min(1.0, step / (history.warmup_steps + 1e-9));
    const StepMetrics metrics = {
        .step = step, .nll = history.nll(step), .lr = lr, .target_tokens = 512};
    if (const auto warning = watch->Observe(metrics, [&] { return history.source_gain; })) {
      warnings[step] = *warning;
    }
    if (history.resume_every > 0 && step % history.resume_every == 0) {
      watch.emplace(config, kBaseline, proto::StallState(watch->state()));
    }
  }
  return warnings;
}

double Flat(int /*step*/) { return kBaseline; }
double Falling(int step) { return std::max(2.0, 8 - step / 50.0); }

TEST(StallWatch, ALossAtTheBaselineGetsOneWarningWithKeysToTry) {
  const auto warnings = Warnings({.nll = Flat});
  ASSERT_EQ(warnings.size(), 1);
  const auto& [step, text] = *warnings.begin();
  EXPECT_LE(step, 600);
  for (const char* word : {"stalled", "optimizer.lr=0.0005", "optimizer.warmup_steps=200"}) {
    EXPECT_NE(text.find(word), std::string::npos) << text;
  }
}

TEST(StallWatch, ShortJobsWarnAtTheSameStep) {
  EXPECT_EQ(*Warnings({.nll = Flat, .resume_every = 7}).begin(), *Warnings({.nll = Flat}).begin());
}

TEST(StallWatch, ALossThatReturnsIsCaughtEvenInWarmUp) {
  const auto collapsing = [](int step) { return step < 500 ? Falling(step) : kBaseline; };
  const auto warnings = Warnings({.nll = collapsing, .warmup_steps = 4000});
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_GT(warnings.begin()->first, 500);
  EXPECT_LT(warnings.begin()->first, 700);
}

TEST(StallWatch, AFallingLossDoesNotExcuseIgnoringTheSource) {
  const auto warnings = Warnings({.nll = Falling, .source_gain = 0.001});
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings.begin()->second.find("ignores its source"), std::string::npos);
}

TEST(StallWatch, HealthyRunsAreQuiet) {
  EXPECT_TRUE(Warnings({.nll = Falling}).empty());
  EXPECT_TRUE(Warnings({.nll = Falling, .source_gain = std::nullopt}).empty());
  const auto one_bad_batch = [](int step) { return step == 900 ? 9 : Falling(step); };
  EXPECT_TRUE(Warnings({.nll = one_bad_batch}).empty());
}

TEST(StallWatch, ALongWarmUpOrALowRateGetsTime) {
  EXPECT_TRUE(Warnings({.nll = Flat, .source_gain = 0, .warmup_steps = 4000}).empty());
  EXPECT_TRUE(Warnings({.nll = Flat, .source_gain = 0, .lr = 1e-5}).empty());
}

}  // namespace
}  // namespace deeppipe
