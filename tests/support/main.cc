// The main function of every C++ test program. One that ran none of its tests has not passed.
#include <gmock/gmock.h>

#include "tests/support/skipped.h"

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  const int status = RUN_ALL_TESTS();
  if (status != 0 || GTEST_FLAG_GET(list_tests)) return status;
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  if (tests.test_to_run_count() == 0) return 1;
  return tests.successful_test_count() > 0 ? 0 : deeppipe::kExitSkipped;
}
