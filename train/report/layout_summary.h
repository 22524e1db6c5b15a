// Prints the model, and what each rank holds of it, before a job's first step.
#pragma once

#include "engine/engine.h"

namespace deeppipe {

// A collective.
void PrintLayout(Engine& engine, const proto::Config& config);

}  // namespace deeppipe
