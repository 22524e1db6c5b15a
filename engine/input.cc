#include "engine/input.h"

#include "model/spec.h"
#include "runtime/error.h"
#include "runtime/io/text_proto.h"
#include "store/stored_config.h"

namespace deeppipe {
namespace {

proto::Config OverStartingPoint(const proto::Config& keys, const StartingPoint& start) {
  if (start.stored == nullptr) return keys;
  return (start.resumes ? OverStoredConfig : OverInitialModel)(
      keys, start.stored->manifest.config(), start.stored->checkpoint);
}

bool Translates(const proto::ModelConfig& model) {
  return model.encoder_layers() > 0 && model.decoder_layers() > 0;
}

Corpus OpenData(const std::string& data, const proto::Config& config) {
  if (data != "synthetic") return OpenCorpus(data);
  return SyntheticCorpus(config.model().vocab_size(), Translates(config.model()),
                         config.train().microbatch_tokens());
}

// Weights that were imported, or that a new run starts from, suit any sentences.
void CheckSameData(const Corpus& corpus, const std::string& data, const StoredRun& stored,
                   bool resumes) {
  const proto::CorpusInfo& before = stored.manifest.corpus();
  if (corpus.spm_model != stored.manifest.spm_model()) {
    throw UserError(
        "--data={} has another vocabulary than the checkpoint {}; give that run's corpus, or start "
        "a new run, which can reuse the vocabulary through `prepare --spm`",
        data, stored.checkpoint.string());
  }
  for (const auto& ours : corpus.info.target_languages()) {
    for (const auto& theirs : before.target_languages()) {
      if (!ours.has_tag_id() || ours.tag_id() != theirs.tag_id() || ours.name() == theirs.name())
        continue;
      throw UserError(
          "--data={} gives {} the tag that the checkpoint {} has for {}; prepare it with --langs "
          "in that run's order, and new languages last",
          data, ours.name(), stored.checkpoint.string(), theirs.name());
    }
  }
  if (resumes && before.has_train_fingerprint() &&
      corpus.info.train_fingerprint() != before.train_fingerprint()) {
    throw UserError(
        "--data={} has other sentences than the checkpoint {} was trained on; give that run's "
        "corpus, or fine-tune into another --out with train.init_from",
        data, stored.checkpoint.string());
  }
}

void CheckModelSuits(const proto::ModelConfig& model, const proto::CorpusInfo& corpus,
                     const std::string& data) {
  if (model.has_vocab_size() && model.vocab_size() != corpus.vocab_size()) {
    throw UserError("model.vocab_size is {}, but {} has {} pieces; leave the key out",
                    model.vocab_size(), data, corpus.vocab_size());
  }
  if (!corpus.parallel() && Translates(model)) {
    throw UserError(
        "{} has one language, but an encoder-decoder needs pairs; set model.encoder_layers=0 for a "
        "language model, or prepare with --langs=SOURCE-TARGET",
        data);
  }
}

}  // namespace

proto::Config ReadConfig(const std::string& file, std::span<const std::string> overrides) {
  proto::Config config;
  if (!file.empty()) MergeTextFile(file, config);
  for (const std::string& assignment : overrides) ApplyOverride(assignment, config);
  return config;
}

Input ResolveInput(const proto::Config& keys, const std::string& data, const StartingPoint& start) {
  Input input = {.config = OverStartingPoint(keys, start)};
  CheckModel(input.config.model());
  input.corpus = OpenData(data, input.config);
  if (start.stored != nullptr) CheckSameData(input.corpus, data, *start.stored, start.resumes);
  CheckModelSuits(input.config.model(), input.corpus.info, data);
  input.config.mutable_model()->set_vocab_size(input.corpus.info.vocab_size());
  return input;
}

}  // namespace deeppipe
