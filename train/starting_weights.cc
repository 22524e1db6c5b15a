#include "train/starting_weights.h"

#include "engine/loading.h"
#include "train/growth.h"
#include "train/saving/restore.h"

namespace deeppipe {

proto::Progress LoadStartingWeights(Engine& engine, Optimizer& optimizer,
                                    const StartingPoint& start, const proto::TrainConfig& train) {
  Weights& weights = engine.stages().weights();
  if (start.stored == nullptr) {
    // One thread would be slow to fill a GPU.
    weights.Initialise(train.seed(), engine.device().is_gpu ? 64 : 1);
    return {};
  }
  CheckpointReader& checkpoint = start.stored->reader();
  ReadTogether(engine.rank().world, [&] {
    start.resumes ? LoadState(checkpoint, engine.rank().backend, weights, optimizer)
                  : StartFrom(checkpoint, engine.spec(), train, weights);
  });
  return start.resumes ? checkpoint.manifest().progress() : proto::Progress();
}

}  // namespace deeppipe
