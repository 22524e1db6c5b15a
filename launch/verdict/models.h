// The parts of the verdict that check one kind of model, on one GPU, against the CPU.
#pragma once

#include <string>

#include "launch/verdict/jobs.h"
#include "launch/verdict/report.h"

namespace deeppipe::verdict {

// A small translator in fp32, for runs that may differ by rounding. `more` changes its keys.
Job Smooth(const Jobs& jobs, std::string name, const Words& more);
// The keys that make a small Llama language model of it.
Words LlamaKeys();

// DeepNet's block, in both precisions.
Finding AgainstCpu(Jobs& jobs);
// Each of these is compared in the same way, and must also keep its bits on another layout.
Finding LlamaBlock(Jobs& jobs);
Finding LongAttention(Jobs& jobs);
Finding GroupedHeads(Jobs& jobs);
Finding PublicBlock(Jobs& jobs);
Finding MuonUpdates(Jobs& jobs);
Finding Schemes(Jobs& jobs);
Finding SplitHead(Jobs& jobs);
// Windows in slices, with one head of keys for each query head, and with groups.
Finding Slices(Jobs& jobs);

}  // namespace deeppipe::verdict
