// The config that a checkpoint stores, and how a later job's keys are laid over it. The schema
// marks the keys that may not change.
#pragma once

#include <string>
#include <vector>

#include "model/spec/spec.h"
#include "proto/checkpoint.pb.h"

namespace deeppipe {

// Sets every key that fixes the model or its training, so that a later change of a default, or of
// the hardware, cannot change a stored run.
proto::Config ConfigToStore(proto::Config config, const ModelSpec& spec);

struct KeyChange {
  std::string key;
  std::string before;
  std::string after;
};
std::vector<KeyChange> ChangedKeys(const proto::Config& before, const proto::Config& after);

// These two throw UserError. `origin` names the checkpoint in their messages.

// The config of a job that goes on with a stored run. The layout is not inherited, since it belongs
// to the machines of one job.
proto::Config OverStoredConfig(const proto::Config& user, const proto::Manifest& manifest,
                               const std::string& origin);

// The config of a new run that starts from stored weights. It inherits only the model's keys, and
// its stacks may grow.
proto::Config OverInitialModel(const proto::Config& user, const proto::Manifest& manifest,
                               const std::string& origin);

}  // namespace deeppipe
