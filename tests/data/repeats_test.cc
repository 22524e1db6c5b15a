// The count of repeated pairs, once there are more than it can remember.
#include "data/prepare/repeats.h"

#include <gtest/gtest.h>

#include <string>

namespace deeppipe {
namespace {

TEST(RepeatCounter, EstimatesPastItsLimitButFindsEveryHeldOutPair) {
  const auto pair = [](int number) {
    return TextPair{.source = "a", .target = std::to_string(number)};
  };
  RepeatCounter counter(4096);
  for (int i = 0; i < 100; ++i) counter.HoldOut(pair(1000 * i));
  for (int i = 0; i < 80000; ++i) counter.Add(pair(i % 50000));
  EXPECT_FALSE(counter.is_exact());
  EXPECT_NEAR(counter.Repeats(), 30000, 2500);  // Three standard errors.
  EXPECT_EQ(counter.held_out_and_added(), 50);
}

}  // namespace
}  // namespace deeppipe
