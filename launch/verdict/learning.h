// The verdict's last part, which is the main job: a thousand layers learn to translate.
#pragma once

#include "launch/verdict/jobs.h"
#include "launch/verdict/report.h"

namespace deeppipe::verdict {

// Throws UserError unless the folder is a prepared corpus of pairs, with some held out.
void CheckLearningCorpus(const std::string& folder);

// It trains on all GPUs, on the user's corpus or else on the demo's.
Finding Learning(Jobs& jobs);

}  // namespace deeppipe::verdict
