// Tests how stored documents become windows and steps.
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "data/batching/batcher.h"
#include "data/documents/document_writer.h"
#include "data/documents/windows.h"
#include "tests/support/temp_folder.h"

namespace deeppipe {
namespace {

constexpr int32_t kEos = 0;

// Every token but the end of sentence is one more than its place in the corpus.
class Documents : public testing::Test {
 protected:
  Windows Store(const std::vector<int>& lengths, int window) {
    proto::CorpusInfo info;
    info.set_vocab_size(1 << 20);
    info.set_eos_id(kEos);
    DocumentWriter writer(folder_ / "train", info, [](uint64_t /*hash*/) {});
    tokens_.clear();
    for (const int length : lengths) {
      for (int i = 1; i <= length; ++i) {
        tokens_.push_back(i < length ? static_cast<int32_t>(tokens_.size()) + 1 : kEos);
        writer.Add(tokens_.back());
      }
      writer.EndDocument();
    }
    const auto files = std::move(writer).Finish();
    return {folder_.path(), {files.begin(), files.end()}, info, window};
  }

  // Checks that each sequence is a stretch of one document, after the token that comes before it.
  void Count(const Microbatch& microbatch, int window, std::map<int32_t, int>& counts) const {
    auto token = microbatch.tokens.target.begin();
    ASSERT_EQ(microbatch.tokens.openers.size(), microbatch.lengths.size());
    for (size_t i = 0; i < microbatch.lengths.size(); ++i) {
      ASSERT_THAT(microbatch.lengths[i].target,
                  testing::AllOf(testing::Ge(1), testing::Le(window)));
      int32_t before = microbatch.tokens.openers[i];
      for (int place = 0; place < microbatch.lengths[i].target; ++place, before = *token++) {
        ASSERT_TRUE(place == 0 || before != kEos);
        if (before != kEos) {
          ASSERT_EQ(*token, tokens_[before]);
        } else if (*token > 1) {
          ASSERT_EQ(tokens_[*token - 2], kEos);
        }
        ++counts[*token];
      }
    }
  }

  TempFolder folder_;
  std::vector<int32_t> tokens_;
};

TEST_F(Documents, AnEpochHasEveryTokenOnceInFullMicrobatchesFromAnyCursor) {
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  const auto upto = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 20; ++trial) {
    const int window = 1 + upto(40);
    const BatchShape shape = {trial % 2 == 0 ? window * upto(3) : window + upto(50), upto(5)};
    std::vector<int> lengths(trial == 0 ? 1500 : 40 + upto(40));
    for (int& length : lengths) length = upto(4) == 1 ? window * upto(3) : 1 + upto(70);
    const Windows windows = Store(lengths, window);
    const auto batcher = MakeBatcher(windows, shape, trial, {});
    std::map<int32_t, int> counts;
    int not_full = 0;
    for (int64_t steps = batcher->StepsUntil(1); steps > 0; --steps) {
      ASSERT_EQ(batcher->cursor().epoch, 0);
      const auto resumed = MakeBatcher(windows, shape, trial, batcher->cursor());
      ASSERT_EQ(resumed->StepsUntil(1), steps);
      const std::span<const Microbatch> step = batcher->Next();
      EXPECT_EQ(resumed->Next().back().tokens.target, step.back().tokens.target);
      for (const Microbatch& microbatch : step) {
        Count(microbatch, window, counts);
        not_full += std::ssize(microbatch.tokens.target) == shape.tokens ? 0 : 1;
      }
    }
    EXPECT_EQ(batcher->epochs_done(), 1);
    EXPECT_LE(not_full, shape.microbatches == 1 ? 2 : 1);
    std::map<int32_t, int> expected;
    for (const int32_t token : tokens_) ++expected[token];
    ASSERT_EQ(counts, expected) << "trial " << trial;
  }
}

TEST_F(Documents, AStartOfTextOpensEachOneOnceAndIsNeverATarget) {
  constexpr int32_t kBos = 99;
  for (const bool stored_with_it : {false, true}) {
    proto::CorpusInfo info;
    info.set_vocab_size(100);
    info.set_eos_id(kEos);
    DocumentWriter writer(folder_ / "train", info, [](uint64_t /*hash*/) {});
    for (const std::vector<int32_t>& document : {std::vector{1, 2, 3, 4, 5}, {6}}) {
      if (stored_with_it) writer.Add(kBos);
      for (const int32_t token : document) writer.Add(token);
      writer.EndDocument();
    }
    const auto files = std::move(writer).Finish();
    info.set_bos_id(kBos);
    const Windows windows(folder_.path(), {files.begin(), files.end()}, info, 4);
    Example in_order;
    for (int64_t i = 0; i < windows.size(); ++i) windows.AppendTo(i, in_order);
    Microbatch in_rows;
    for (const int row : {0, 1}) windows.AppendRow(row, {0, 4}, in_rows);
    for (const Example& all : {in_order, in_rows.tokens}) {
      EXPECT_THAT(all.target, testing::ElementsAre(1, 2, 3, 4, 5, kEos, 6, kEos));
      EXPECT_THAT(all.openers, testing::ElementsAre(kBos, 4, kBos));
    }
    EXPECT_EQ(windows.tokens(), 8);
  }
}

TEST_F(Documents, EachIsCutFromItsOwnStart) {
  const Windows windows = Store({3, 17, 8, 2}, 8);
  std::vector<int> lengths;
  Example all;
  for (int64_t i = 0; i < windows.size(); ++i) {
    lengths.push_back(windows.Lengths(i).target);
    windows.AppendTo(i, all);
  }
  EXPECT_THAT(lengths, testing::ElementsAre(3, 8, 8, 1, 8, 2));
  EXPECT_THAT(all.openers, testing::ElementsAre(kEos, kEos, 11, 19, kEos, kEos));
  EXPECT_EQ(all.target, tokens_);
}

TEST_F(Documents, ShortOnesDoNotBreakUpTheWindowsOfALongOne) {
  const Windows windows = Store({3, 801, 5, 2}, 8);
  const auto batcher = MakeBatcher(windows, {8, 1}, 1, {});
  int whole = 0;
  while (batcher->cursor().epoch == 0) whole += batcher->Next()[0].lengths[0].target == 8 ? 1 : 0;
  EXPECT_GE(whole, 99);
}

TEST_F(Documents, ACorpusThatFitsInOneStepKeepsEveryWindowWhole) {
  const Windows windows = Store({5, 6, 7}, 8);
  const auto batcher = MakeBatcher(windows, {8, 3}, 1, {});
  for (int step = 0; step < 2; ++step) {
    std::vector<int> lengths;
    for (const Microbatch& microbatch : batcher->Next()) {
      for (const ExampleLengths& own : microbatch.lengths) lengths.push_back(own.target);
    }
    EXPECT_THAT(lengths, testing::UnorderedElementsAre(5, 6, 7));
  }
}

}  // namespace
}  // namespace deeppipe
