#include "engine/data_checks.h"

#include <algorithm>
#include <utility>

#include "data/documents/windows.h"
#include "model/config.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

bool HasPrompts(const Corpus& corpus) {
  return std::ranges::any_of(SharesOf(*corpus.train), [](const SharedExamples& part) {
    const auto* windows = dynamic_cast<const Windows*>(part.examples);
    return windows != nullptr && windows->has_prompts();
  });
}

std::vector<uint64_t> FingerprintsOf(const Corpus& corpus) {
  if (corpus.mixture() == nullptr) return {corpus.info.train_fingerprint()};
  std::vector<uint64_t> all;
  for (const Mixture::Part& part : corpus.mixture()->parts()) all.push_back(part.fingerprint);
  return all;
}

// Returns the stored weights in the order of the corpora, if the run had weights.
std::vector<double> FollowStoredData(const Corpus& corpus, const std::string& data,
                                     const StoredRun& stored) {
  const std::vector<uint64_t> given = FingerprintsOf(corpus);
  const std::vector<proto::DataPlace> places = DataPlacesOf(stored.manifest());
  const auto& before = stored.manifest().config().train().data_weights();
  std::vector<double> weights(before.size() == std::ssize(places) ? places.size() : 0);
  for (int i = 0; i < std::ssize(places); ++i) {
    const size_t now = std::ranges::find(given, places[i].train_fingerprint()) - given.begin();
    if (now < weights.size()) weights[now] = before[i];
    if (now < given.size()) continue;
    throw UserError(
        "--data={} has other sentences than the checkpoint {} was trained on; give {}. To move on "
        "from a corpus, list it beside the new one, with a 0 in train.data_weights, or fine-tune "
        "into another --out with train.init_from",
        data, stored.checkpoint().string(),
        places.size() == 1 ? "that run's corpus"
                           : fmt::format("all {} of its corpora, of which number {} is missing",
                                         places.size(), i + 1));
  }
  return weights;
}

void CheckMixtureKeys(const proto::TrainConfig& train) {
  if (train.has_epochs()) {
    throw UserError(
        "train.epochs cannot give the length of a mixture, whose corpora end at different times; "
        "set train.steps");
  }
  if (train.temperature() > 1) {
    throw UserError(
        "train.temperature is for the directions of one corpus; weight a mixture with "
        "train.data_weights");
  }
}

}  // namespace

void CheckSameVocabulary(const proto::ModelConfig& users, const Corpus& corpus,
                         const std::string& data, const StartingPoint& start) {
  const StoredRun& stored = *start.stored;
  if (corpus.spm_model != stored.manifest().spm_model() &&
      !stored.manifest().kept_files().empty()) {
    throw UserError(
        "--data={} has another vocabulary than the imported model {}; tokenise the text with "
        "tools/tokenize_text.py, and prepare that with --tokens",
        data, stored.checkpoint().string());
  }
  if (corpus.spm_model != stored.manifest().spm_model()) {
    throw UserError(
        "--data={} has another vocabulary than the checkpoint {}; give that run's corpus, or start "
        "a new run, which can reuse the vocabulary through `prepare --spm`",
        data, stored.checkpoint().string());
  }
  const int size = corpus.info.vocab_size();
  const int before = stored.manifest().corpus().vocab_size();
  const bool may_grow = !start.resumes && size > before;
  if (size == before || (may_grow && (!corpus.info.documents() || users.vocab_size() == size)))
    return;
  if (corpus.info.documents()) {
    throw UserError(
        "--data={} has a vocabulary of {}, but the checkpoint {} has {}; if the tokens are that "
        "model's, prepare them with --vocab_size={}{}",
        data, size, stored.checkpoint().string(), before, before,
        size < before ? ""
                      : fmt::format(". If you have added tokens, start a run with train.init_from "
                                    "and model.vocab_size={}",
                                    size));
  }
  if (!start.resumes) return;
  throw UserError(
      "--data={} has a language for which the checkpoint {} has no tag; fine-tune into another "
      "--out with train.init_from",
      data, stored.checkpoint().string());
}

void CheckModelSuits(const proto::ModelConfig& users, const Input& input, const std::string& data) {
  const proto::CorpusInfo& corpus = input.corpus.info;
  if (users.has_vocab_size() && users.vocab_size() != corpus.vocab_size()) {
    throw UserError("model.vocab_size is {}, but {} has {} pieces; leave the key out",
                    users.vocab_size(), data, corpus.vocab_size());
  }
  if (corpus.documents() && input.corpus.spm_model.empty() &&
      input.config.model().decoder_layers() == 0) {
    throw UserError(
        "{} was made of token files, which have no piece to mask with; set model.encoder_layers=0 "
        "and model.decoder_layers for a language model, or prepare text with --documents",
        data);
  }
  if (input.config.model().decoder_layers() == 0 && HasPrompts(input.corpus)) {
    throw UserError(
        "{} has prompts, which only a decoder can answer; set model.encoder_layers=0 and "
        "model.decoder_layers",
        data);
  }
  if (!corpus.parallel() && SpecOf(input.config).depth.has_both()) {
    throw UserError(
        "{} has one language, but an encoder-decoder needs pairs; set model.encoder_layers=0 for a "
        "language model, or prepare with --langs=SOURCE-TARGET",
        data);
  }
}

void CheckWindow(const proto::CorpusInfo& model, int window) {
  if (!model.has_sliding_window() || window <= model.sliding_window()) return;
  throw UserError(
      "train.sequence_tokens is {}, but this model's attention has a sliding_window of {}, which "
      "deeppipe lacks; use a window that is no longer",
      window, model.sliding_window());
}

std::vector<proto::DataPlace> DataPlacesOf(const proto::Manifest& manifest) {
  const proto::Progress& progress = manifest.progress();
  if (!progress.data().empty()) return {progress.data().begin(), progress.data().end()};
  if (!manifest.corpus().has_train_fingerprint()) return {};
  proto::DataPlace place;
  place.set_train_fingerprint(manifest.corpus().train_fingerprint());
  place.set_epoch(progress.epoch());
  place.set_position(progress.position());
  place.set_share(1);
  return {place};
}

void SettleMixture(const proto::TrainConfig& users, const std::string& data,
                   const StartingPoint& start, Input& input) {
  auto& weights = *input.config.mutable_train()->mutable_data_weights();
  if (start.resumes) {
    const std::vector<double> stored = FollowStoredData(input.corpus, data, *start.stored);
    if (users.data_weights().empty()) weights.Assign(stored.begin(), stored.end());
  }
  if (input.corpus.synthetic()) return;
  const size_t corpora = FingerprintsOf(input.corpus).size();
  if (!weights.empty() && std::cmp_not_equal(weights.size(), corpora)) {
    throw UserError(
        "{}train.data_weights has {} weight(s), but --data={} names {}; give one for each",
        users.data_weights().empty() ? "the run's " : "", weights.size(), data, corpora);
  }
  if (!weights.empty() && std::ranges::max(weights) == 0)
    throw UserError("every one of train.data_weights is 0; raise one of them");
  auto* mixture = dynamic_cast<Mixture*>(input.corpus.train.get());
  if (mixture == nullptr) return;
  CheckMixtureKeys(input.config.train());
  mixture->SetWeights(std::vector(weights.begin(), weights.end()));
}

}  // namespace deeppipe
