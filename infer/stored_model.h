// Opens a trained model for `score`, `translate` and `generate`.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "infer/decoder.h"
#include "proto/checkpoint.pb.h"
#include "store/checkpoint_list.h"

namespace deeppipe {

// Throws UserError if the model cannot turn text into tokens.
void RequireVocabulary(const proto::Manifest& manifest, const std::filesystem::path& run);

// Throws UserError for a key that a command which only runs a stored model would ignore. `own` are
// those that this one takes, beside the ones that all such commands do.
void RefuseIgnoredKeys(proto::Config keys, std::string_view command,
                       std::span<const std::string_view> own);

// The most tokens that a language model is to see at once. A model of sentences has no such limit.
// Throws UserError if the user's keys give it one.
std::optional<int> WindowOf(const proto::Manifest& manifest, const proto::Config& keys);

class StoredModel {
 public:
  // The windows that a command wants, and the slices that each is to be cut into.
  struct Batches : BatchShape {
    int slices = 1;
  };

  struct Use {
    std::string_view command;
    std::vector<std::string_view> keys;  // As RefuseIgnoredKeys takes them.
    // Reads the command's input, and returns the micro-batches that suit it. It is given the user's
    // keys, and then those over the run's. It throws UserError for bad input, and runs again for
    // each checkpoint that has to be tried.
    FunctionRef<Batches(const proto::Manifest&, const proto::Config& keys, const proto::Config&)>
        prepare;
  };

  // A collective. It refuses a model without a decoder, and a key that the command would ignore.
  StoredModel(World& world, const CheckpointChoice& choice, std::span<const std::string> overrides,
              const Use& use);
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
