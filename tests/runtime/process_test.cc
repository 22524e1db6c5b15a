// Starting other programs.
#include "runtime/io/process.h"

#include <gmock/gmock.h>

#include "runtime/io/files.h"
#include "tests/support/temp_folder.h"

namespace deeppipe {
namespace {

TEST(Process, GetsItsArgumentsAsTheyAreAndKeepsItsOutputInTheLog) {
  const TempFolder folder;
  const ProcessResult result =
      RunProcess({.command = {"echo", "$HOME; 'a' *"}, .log = folder.path() / "log"});
  EXPECT_EQ(result.status, 0);
  EXPECT_EQ(result.output, "$HOME; 'a' *\n");
  EXPECT_EQ(ReadFile(folder.path() / "log", 100), result.output);
}

TEST(Process, InheritsOnlyTheVariablesThatItMay) {
  const auto none = [](std::string_view /*variable*/) { return false; };
  EXPECT_EQ(RunProcess({.command = {"env"}, .inherits = none, .more_variables = {"A=1"}}).output,
            "A=1\n");
}

TEST(Process, HasAStatusThatSaysHowItEnded) {
  EXPECT_EQ(RunProcess({.command = {"false"}}).status, 1);
  EXPECT_EQ(RunProcess({.command = {"no such program"}}).status, ProcessResult::kNoSuchProgram);
  EXPECT_EQ(RunProcess({.command = {"sleep", "60"}, .timeout_seconds = 0.1}).status,
            ProcessResult::kTimedOut);
}

}  // namespace

}  // namespace deeppipe
