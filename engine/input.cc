#include "engine/input.h"

#include <algorithm>
#include <optional>

#include "data/corpus_list.h"
#include "engine/data_checks.h"
#include "model/config.h"
#include "model/pass/decoding.h"
#include "model/spec/spec.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/text_proto.h"
#include "store/checkpoint_list.h"
#include "store/stored_config.h"

namespace deeppipe {
namespace {

// Smaller products leave much of a GPU idle, and larger micro-batches take memory for little gain.
constexpr int kGpuMicrobatchTokens = 4096;

proto::Config OverStartingPoint(const proto::Config& keys, const StartingPoint& start) {
  if (start.stored == nullptr) return keys;
  proto::Config others = keys;
  // The vocabulary may grow, so it is checked against the data.
  if (others.has_model()) others.mutable_model()->clear_vocab_size();
  return (start.resumes ? OverStoredConfig : OverInitialModel)(others, start.stored->manifest(),
                                                               start.stored->checkpoint());
}

bool Translates(const proto::ModelConfig& model) {
  return model.encoder_layers() > 0 && model.decoder_layers() > 0;
}

int WindowOf(const proto::TrainConfig& train) {
  if (train.has_sequence_tokens()) return train.sequence_tokens();
  return train.has_microbatch_tokens() ? std::min(kUsualWindow, train.microbatch_tokens())
                                       : kUsualWindow;
}

// The user's own size, or the stored run's, stands as it is. Any other grows to hold whole windows
// and the longest example.
int CapacityOf(const proto::TrainConfig& train, bool is_given, int usual, const Corpus& corpus) {
  constexpr int kMultiple = 64;
  if (is_given) return usual;
  if (corpus.info.documents()) return static_cast<int>(RoundUp(usual, train.sequence_tokens()));
  const int longest = LongestSequence(corpus, train);
  return longest <= usual ? usual : static_cast<int>(RoundUp(longest, kMultiple));
}

void CheckSlices(const proto::Config& config, const Corpus& corpus) {
  const int window = config.train().sequence_tokens();
  const int tokens = config.train().microbatch_tokens();
  if (window <= tokens) return;
  const std::string fault = fmt::format(
      "train.sequence_tokens={} does not fit in train.microbatch_tokens={}", window, tokens);
  if (config.model().encoder_layers() > 0) {
    throw UserError(
        "{}, and a model with an encoder cannot take a window in slices, since its tokens attend "
        "to later ones; set train.microbatch_tokens={}, or model.encoder_layers=0 for a language "
        "model",
        fault, window);
  }
  if (!CanBeSliced(config, corpus)) {
    throw UserError(
        "{}, and only documents are cut into slices; leave train.sequence_tokens out for this "
        "corpus of sentences",
        fault);
  }
  if (window % tokens != 0) {
    int divisor = tokens;
    while (window % divisor != 0) ++divisor;
    throw UserError(
        "{}, and is no whole number of such slices; set train.microbatch_tokens to a divisor of "
        "the window, such as {}",
        fault, divisor);
  }
  const int slices = window / tokens;
  if (const int count = config.train().microbatches(); count % slices != 0) {
    throw UserError(
        "a window of {} tokens is {} slices of {}, so a step of train.microbatches={} would end "
        "inside a window; set that key to a multiple of {}, such as {}",
        window, slices, tokens, count, slices, RoundUp(count, slices));
  }
}

// Language models see most of their text only once, and so have no use for regularisers.
void SuitDocuments(int window, proto::Config& config) {
  config.mutable_train()->set_sequence_tokens(window);
  if (!config.train().has_label_smoothing()) config.mutable_train()->set_label_smoothing(0);
  if (!config.model().has_dropout()) config.mutable_model()->set_dropout(0);
}

void FitSlidingWindow(const proto::CorpusInfo& model, proto::TrainConfig& train) {
  if (!model.has_sliding_window()) return;
  if (!train.has_sequence_tokens())
    train.set_sequence_tokens(std::min(WindowOf(train), model.sliding_window()));
  CheckWindow(model, train.sequence_tokens());
}

Corpus OpenData(const std::string& data, const proto::Config& config, const StoredRun* stored,
                int capacity) {
  const proto::TrainConfig& train = config.train();
  if (data != kSynthetic) {
    return OpenCorpora(data, stored != nullptr ? &stored->manifest().corpus() : nullptr,
                       WindowOf(train));
  }
  RefuseCorpusNamedSynthetic("");
  const bool assumes = train.has_assumed_vocab_size() && !config.model().has_vocab_size();
  return SyntheticCorpus(assumes ? train.assumed_vocab_size() : config.model().vocab_size(),
                         Translates(config.model()), capacity, train.sequence_tokens());
}

}  // namespace

int LongestSequence(const Corpus& corpus, const proto::TrainConfig& train) {
  return std::max({corpus.train->LengthBound(), corpus.valid ? corpus.valid->LengthBound() : 0,
                   train.sequence_tokens()});
}

BatchShape BatchShapeOf(const proto::TrainConfig& train) {
  const int slices = WindowSlices(train);
  return {train.microbatch_tokens() * slices, train.microbatches() / slices};
}

std::string DescribeStep(const proto::TrainConfig& train) {
  const auto [tokens, count] = BatchShapeOf(train);
  if (WindowSlices(train) == 1) return fmt::format("{} micro-batches of {} tokens", count, tokens);
  return fmt::format("{} window(s) of {} tokens, in {} slices of {}", count, tokens,
                     train.microbatches(), train.microbatch_tokens());
}

bool CanBeSliced(const proto::Config& config, const Corpus& corpus) {
  return config.model().encoder_layers() == 0 && config.train().has_sequence_tokens() &&
         (corpus.info.documents() || corpus.synthetic());
}

void RefuseCorpusNamedSynthetic(const std::filesystem::path& folder) {
  std::error_code absent;
  if (!std::filesystem::exists(folder / kSynthetic / "corpus.txtpb", absent)) return;
  throw UserError(
      "`synthetic` means random tokens, but a prepared corpus has that name too; write ./synthetic "
      "for the corpus, or rename it");
}

proto::Config ReadConfig(const std::string& file, std::span<const std::string> overrides) {
  proto::Config config;
  if (!file.empty()) MergeTextFile(file, config);
  proto::Config arguments;
  for (const std::string& assignment : overrides) {
    const auto length = arguments.train().length_case();
    ApplyOverride(assignment, arguments);
    if (length != proto::TrainConfig::LENGTH_NOT_SET && length != arguments.train().length_case()) {
      throw UserError("train.steps and train.epochs both give the run's length; leave one out");
    }
    ApplyOverride(assignment, config);
  }
  return config;
}

int ValidationBeam(const proto::Config& config) {
  const proto::TrainConfig& train = config.train();
  if (!Translates(config.model()) || train.validate_every() == 0) return 0;
  const auto measure = ChoiceOf<proto::TrainConfig::Measure>(train.best_by());
  return std::max(train.valid_beam(), measure == proto::TrainConfig::NLL ? 0 : 1);
}

int LongestValidated(const proto::Config& config, const Corpus& corpus) {
  if (corpus.valid == nullptr || config.train().validate_every() == 0) return 0;
  const int longest = corpus.valid->LengthBound();
  const int beam = ValidationBeam(config);
  if (beam == 0) return longest;
  const int learnt = std::min(corpus.train->LengthBound(), config.train().microbatch_tokens());
  return std::max(beam,
                  UsualTranslationTokens(std::max({longest, learnt, corpus.info.longest_side()})));
}

Input ResolveInput(const proto::Config& keys, const std::string& data, bool on_gpu,
                   const StartingPoint& start) {
  Input input = {.config = OverStartingPoint(keys, start)};
  CheckModel(input.config.model());
  proto::TrainConfig& train = *input.config.mutable_train();
  const bool trained = start.resumes && !start.stored->manifest().imported();
  const int usual = on_gpu && !train.has_microbatch_tokens() && !trained
                        ? kGpuMicrobatchTokens
                        : train.microbatch_tokens();
  if (start.stored != nullptr) FitSlidingWindow(start.stored->manifest().corpus(), train);
  input.corpus = OpenData(data, input.config, start.stored, usual);
  if (start.stored != nullptr) CheckSameVocabulary(keys.model(), input.corpus, data, start);
  if (!start.only_evaluates) SettleMixture(keys.train(), data, start, input);
  CheckModelSuits(keys.model(), input, data);
  const bool documents = input.corpus.info.documents();
  if (documents) SuitDocuments(WindowOf(train), input.config);
  // A resume with a new window fits the stored micro-batch to it, unless that is a slice.
  const bool refits =
      documents && trained && WindowSlices(start.stored->manifest().config().train()) == 1 &&
      train.sequence_tokens() != start.stored->manifest().config().train().sequence_tokens();
  const bool is_given = (refits ? keys.train() : train).has_microbatch_tokens();
  train.set_microbatch_tokens(CapacityOf(train, is_given, usual, input.corpus));
  CheckSlices(input.config, input.corpus);
  input.config.mutable_model()->set_vocab_size(input.corpus.info.vocab_size());
  return input;
}

Input DescribeInput(const proto::Config& keys, const std::string& data, bool on_gpu) {
  const std::string named = data.empty() ? std::string(kSynthetic) : data;
  if (keys.train().init_from().empty()) return ResolveInput(keys, named, on_gpu);
  std::optional<StoredRun> stored;
  try {
    stored.emplace(Choose({keys.train().init_from()}, {}));
  } catch (const DamagedCheckpoint& damage) {
    throw UserError("{}; name a sound checkpoint as train.init_from", damage.what());
  }
  if (named != kSynthetic) return ResolveInput(keys, data, on_gpu, {&*stored});
  proto::Config config = OverStartingPoint(keys, {&*stored});
  if (data.empty() && stored->manifest().corpus().documents())
    SuitDocuments(WindowOf(config.train()), config);
  return ResolveInput(config, named, on_gpu);
}

}  // namespace deeppipe
