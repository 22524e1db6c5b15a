#include "infer/row_pool.h"

#include <gtest/gtest.h>

namespace deeppipe {
namespace {

TEST(RowPoolTest, GivesTheFirstGapThatIsLargeEnough) {
  RowPool pool(10);
  for (const int count : {2, 3, 4}) pool.Take(pool.Find(count).value(), count);
  EXPECT_EQ(pool.Find(1), 9);
  EXPECT_EQ(pool.Find(2), std::nullopt);
  pool.Return(2);
  EXPECT_EQ(pool.Find(3), 2);
  EXPECT_EQ(pool.Find(4), std::nullopt);
  pool.Return(0);
  EXPECT_EQ(pool.Find(5), 0);
}

}  // namespace
}  // namespace deeppipe
