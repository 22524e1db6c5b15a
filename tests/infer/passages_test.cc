// How a long line is cut for a translator.
#include "infer/passages.h"

#include <gmock/gmock.h>

namespace deeppipe {
namespace {

using ::testing::ElementsAre;

std::vector<std::string_view> Cut(std::string_view line, size_t most_bytes) {
  return Passages(line, [&](std::string_view passage) { return passage.size() <= most_bytes; });
}

TEST(Passages, AreSentencesWithTheirClosingQuotes) {
  EXPECT_THAT(Cut("Dr. Lee paid 3.50 for it. \"Was it too much?\" Perhaps", 100),
              ElementsAre("Dr. Lee paid 3.50 for it.", "\"Was it too much?\"", "Perhaps"));
  EXPECT_THAT(Cut("今天天气很好。我们去公园吧！", 100),
              ElementsAre("今天天气很好。", "我们去公园吧！"));
}

TEST(Passages, ALongSentenceIsCutBetweenWordsOrElseCharacters) {
  EXPECT_THAT(Cut("one two three four", 10), ElementsAre("one two", "three four"));
  EXPECT_THAT(Cut("猫狗鸟", 1), ElementsAre("猫", "狗", "鸟"));
}

}  // namespace
}  // namespace deeppipe
