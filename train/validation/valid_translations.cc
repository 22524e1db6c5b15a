#include "train/validation/valid_translations.h"

#include <algorithm>

#include "infer/quality.h"
#include "infer/translator.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

constexpr int64_t kBlockPairs = 4096;
constexpr size_t kSamples = 5;

bool HasBleu(const StoredDirection& direction) {
  return SuitsBleu(direction.name.substr(direction.name.rfind('-') + 1));
}

class DirectionScorer {
 public:
  DirectionScorer(World& world, const Corpus& corpus, const Vocabulary& vocabulary,
                  Translator& translator)
      : world_(world), corpus_(corpus), vocabulary_(vocabulary), translator_(translator) {}

  TranslationQuality Score(const StoredDirection& direction) {
    TranslationQuality result = {direction.name};
    Quality quality;
    for (const auto& [first, count] : direction.runs) {
      for (int64_t done = 0; done < count; done += kBlockPairs) {
        world_.Together([&, start = first + done,
                         left = count - done] { Read(start, std::min(left, kBlockPairs)); },
                        "the validation text to be read");
        const auto translations = translator_.Translate(sources_);
        for (size_t i = 0; i < sources_.size(); ++i) {
          const std::string& text = translations[i].front().text;
          quality.Add(text, references_[i]);
          if (result.samples.size() == kSamples) continue;
          result.samples.push_back({sources_[i].text, text, references_[i]});
        }
      }
    }
    result.chrf = quality.Chrf();
    if (HasBleu(direction)) result.bleu = quality.Bleu();
    return result;
  }

 private:
  void Read(int64_t first, int64_t count) {
    const bool tagged = std::ranges::any_of(corpus_.info.target_languages(),
                                            &proto::CorpusInfo::Language::has_tag_id);
    sources_.clear();
    references_.clear();
    for (int64_t index = first; index < first + count; ++index) {
      Example pair;
      corpus_.valid->AppendTo(index, pair);
      Source& source = sources_.emplace_back();
      if (tagged) source.tag = pair.source.front();
      source.pieces.assign(pair.source.begin() + (tagged ? 1 : 0), pair.source.end() - 1);
      source.text = vocabulary_.Decode(source.pieces);
      const auto stored = corpus_.valid_references.find(index);
      references_.push_back(stored != corpus_.valid_references.end()
                                ? stored->second
                                : vocabulary_.Decode(pair.target));
    }
  }

  World& world_;
  const Corpus& corpus_;
  const Vocabulary& vocabulary_;
  Translator& translator_;
  std::vector<Source> sources_;
  std::vector<std::string> references_;
};

}  // namespace

void CheckValidationKeys(const proto::Config& config, const Corpus& corpus) {
  const auto measure = ChoiceOf<proto::TrainConfig::Measure>(config.train().best_by());
  if (measure == proto::TrainConfig::NLL) return;
  if (config.model().encoder_layers() == 0 || config.model().decoder_layers() == 0) {
    throw UserError("train.best_by={} needs an encoder and a decoder; leave the key out",
                    config.train().best_by());
  }
  for (const StoredDirection& direction : corpus.valid_directions) {
    if (measure == proto::TrainConfig::BLEU && !HasBleu(direction)) {
      throw UserError("BLEU's usual tokeniser does not suit {}; set train.best_by=chrf",
                      direction.name);
    }
  }
}

std::vector<TranslationQuality> TranslateValidationText(const DecoderRoom& room,
                                                        const Corpus& corpus, int beam) {
  const Vocabulary vocabulary(corpus.spm_model, "the corpus's vocabulary");
  Translator translator(room, {.vocabulary = vocabulary,
                               .eos = corpus.info.eos_id(),
                               .longest_learnt = corpus.info.longest_side(),
                               .search = {.beam = beam}});
  DirectionScorer scorer(room.engine.rank().world, corpus, vocabulary, translator);
  std::vector<TranslationQuality> results;
  for (const StoredDirection& direction : corpus.valid_directions) {
    results.push_back(scorer.Score(direction));
  }
  return results;
}

}  // namespace deeppipe
