#include "store/upgrade.h"

#include <algorithm>

#include "data/special_ids.h"
#include "runtime/error.h"
#include "store/transformers/text_settings.h"

namespace deeppipe {
namespace {

// For a manifest that does not say what its checkpoint was saved for.
void AddPurpose(proto::Manifest& manifest) {
  proto::Progress& progress = *manifest.mutable_progress();
  proto::TrainConfig& train = *manifest.mutable_config()->mutable_train();
  const int64_t step = progress.step();
  const bool ended =
      train.has_epochs() ? progress.epoch() >= train.epochs() : step >= train.steps();
  const bool due = train.checkpoint_every() > 0 && step % train.checkpoint_every() == 0;
  const bool best = progress.has_valid_nll() && progress.valid_nll() == progress.best_valid_nll();
  progress.set_periodic(ended || due || !best);
  progress.clear_best_valid_nll();
  if (manifest.config().optimizer().schedule() == "cosine" && (ended || !train.has_epochs())) {
    progress.set_total_steps(ended ? step : train.steps());
  }
  // Such a manifest has its release's defaults written out, and these two could lose work.
  if (train.checkpoint_minutes() == 0) train.clear_checkpoint_minutes();
  if (train.microbatch_tokens() == 256) train.clear_microbatch_tokens();
}

// For one that does not say whether it was imported. Only training stored a seed.
void AddOrigin(proto::Manifest& manifest) {
  proto::Config& config = *manifest.mutable_config();
  proto::CorpusInfo& corpus = *manifest.mutable_corpus();
  manifest.set_imported(!config.train().has_seed());
  if (!manifest.imported()) config.mutable_model()->set_start("paper");
  if (corpus.documents()) {
    const int window = std::max(config.train().sequence_tokens(), corpus.longest_side());
    if (window > 1) corpus.set_window(window);
  }
  if (manifest.kept_files().empty()) return;
  try {
    transformers::ReadTextSettings(manifest);
    if (manifest.imported()) return;
    // It was trained to start and to end its documents with the corpus's end of sentence.
    corpus.clear_bos_id();
    corpus = DocumentsInModelsIds(corpus, corpus);
  } catch (const UserError&) {
    // Such files were never read before, and the model must still open.
  }
}

}  // namespace

void UpgradeManifest(proto::Manifest& manifest) {
  if (!manifest.progress().has_periodic()) AddPurpose(manifest);
  if (!manifest.has_imported()) AddOrigin(manifest);
}

}  // namespace deeppipe
