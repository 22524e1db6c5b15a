// Fills in what the manifest of an earlier release leaves out.
#pragma once

#include "proto/checkpoint.pb.h"

namespace deeppipe {

// A manifest of this release stays as it is.
void UpgradeManifest(proto::Manifest& manifest);

}  // namespace deeppipe
