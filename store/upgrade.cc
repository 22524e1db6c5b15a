#include "store/upgrade.h"

namespace deeppipe {

void UpgradeManifest(proto::Manifest& manifest) {
  proto::Progress& progress = *manifest.mutable_progress();
  if (progress.has_periodic()) return;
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

}  // namespace deeppipe
