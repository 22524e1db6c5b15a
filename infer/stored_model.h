// Opens a trained model for `score`, `translate` and `generate`.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "infer/decoder.h"
#include "proto/checkpoint.pb.h"
#include "store/checkpoint_list.h"

namespace deeppipe {

// Throws UserError if the model cannot turn text into tokens.
void RequireVocabulary(const proto::Manifest& manifest, const std::filesystem::path& run);

class StoredModel {
 public:
  // It reads the command's input, and may change the config to suit it. It throws UserError for bad
  // input, and runs again for each checkpoint that has to be tried.
  using Prepare = FunctionRef<void(const proto::Manifest&, proto::Config&)>;

  // A collective. The config is the user's keys over the run's. It refuses a model without a
  // decoder.
  StoredModel(World& world, const CheckpointChoice& choice, std::span<const std::string> overrides,
              Prepare prepare);
  StoredModel(const StoredModel&) = delete;
  StoredModel& operator=(const StoredModel&) = delete;

  const proto::Manifest& manifest() const { return manifest_; }
  Engine& engine() const { return *engine_; }
  // Of the checkpoints whose mean it is, newest first.
  const std::vector<int64_t>& steps() const { return steps_; }
  // It lets a decoder use all that the engine has.
  DecoderRoom RoomToDecode() const;

 private:
  proto::Manifest manifest_;
  proto::Config config_;
  std::unique_ptr<Engine> engine_;
  std::vector<int64_t> steps_;
};

}  // namespace deeppipe
