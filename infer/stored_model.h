// Opens a trained model for `score`, `translate` and `generate`.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "engine/engine.h"
#include "proto/checkpoint.pb.h"
#include "store/checkpoint_list.h"

namespace deeppipe {

class StoredModel {
 public:
  // It reads the command's input, and may change the config to suit it. It throws UserError for bad
  // input, and runs again for each checkpoint that has to be tried.
  using Prepare = FunctionRef<void(const proto::Manifest&, proto::Config&)>;

  // A collective. The config is the user's keys over the run's. It refuses a model without a
  // decoder or a vocabulary.
  StoredModel(World& world, const CheckpointChoice& choice, std::span<const std::string> overrides,
              Prepare prepare);
  StoredModel(const StoredModel&) = delete;
  StoredModel& operator=(const StoredModel&) = delete;

  const proto::Manifest& manifest() const { return manifest_; }
  Engine& engine() const { return *engine_; }

 private:
  proto::Manifest manifest_;
  proto::Config config_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace deeppipe
