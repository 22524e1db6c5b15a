#include "runtime/io/ticker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace deeppipe {
namespace {

TEST(Ticker, SpeaksOnlyOfWorkThatTakesLong) {
  using std::chrono::milliseconds;
  testing::internal::CaptureStderr();
  {
    const Ticker quick("adding", std::chrono::hours(1));
    const Ticker slow("planning", milliseconds(1));
    std::this_thread::sleep_for(milliseconds(500));
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::MatchesRegex("(still planning, after [0-9]+ s\n)+"));
}

}  // namespace
}  // namespace deeppipe
