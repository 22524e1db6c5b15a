// A corpus of random tokens that is computed, not stored.
#include <algorithm>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/corpus.h"

namespace deeppipe {
namespace {

constexpr int kLongestSentence = 35;  // That Lengths can draw.

class SyntheticExamples : public Examples {
 public:
  SyntheticExamples(const proto::CorpusInfo& info, int max_tokens, int length)
      : info_(info),
        max_tokens_(length > 0 ? length : std::min(max_tokens, kLongestSentence)),
        length_(length) {}

  // With sentences, a billion tokens a side.
  int64_t size() const override { return int64_t{1} << 26; }
  int LengthBound() const override { return max_tokens_; }

  // As in Multi30k: about 15 tokens, give or take 5, with a long tail and sides that correlate.
  ExampleLengths Lengths(int64_t index) const override {
    if (length_ > 0) return {.source = info_.parallel() ? length_ : 0, .target = length_};
    uint64_t bits = MixWords(0, index);
    const auto below = [&bits](int n) {
      return static_cast<int>(std::exchange(bits, bits / n) % n);
    };
    int target = 4 + below(9);
    target += below(9);
    const int tail = below(4);
    target += tail * below(5);
    const int source = std::clamp(target - 3 + below(7), 2, std::max(max_tokens_, 2));
    return {.source = info_.parallel() ? source : 0, .target = std::min(target, max_tokens_)};
  }

  void AppendTo(int64_t index, Example& example) const override {
    const ExampleLengths lengths = Lengths(index);
    AppendSide(MixWords(1, index), lengths.source, example.source);
    AppendSide(MixWords(2, index), lengths.target, example.target);
  }

 private:
  void AppendSide(uint64_t key, int length, std::vector<int32_t>& side) const {
    const int first = info_.unk_id() + 1;
    for (int i = 1; i < length; ++i) {
      side.push_back(first + static_cast<int>(MixWords(key, i) % (info_.vocab_size() - first)));
    }
    if (length > 0) side.push_back(info_.eos_id());
  }

  proto::CorpusInfo info_;
  int max_tokens_;
  int length_;
};

}  // namespace

Corpus SyntheticCorpus(int vocab_size, bool parallel, int max_tokens, int length) {
  Corpus corpus;
  corpus.info.set_vocab_size(vocab_size);
  corpus.info.set_parallel(parallel);
  corpus.train = std::make_unique<SyntheticExamples>(corpus.info, max_tokens, length);
  return corpus;
}

}  // namespace deeppipe
