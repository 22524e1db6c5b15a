// The parts of the verdict that time training.
#pragma once

#include "launch/verdict/jobs.h"
#include "launch/verdict/report.h"

namespace deeppipe::verdict {

// The headline's shape at its best size of micro-batch, for a few steps, and then the peers.
Finding Benchmark(Jobs& jobs);
// The same for half a minute, at each of the two published shapes.
Finding Headline(Jobs& jobs);
Finding Wide(Jobs& jobs);
// A Llama language model at two lengths of sequence, each at its best size of micro-batch.
Finding LanguageModel(Jobs& jobs);
// Each operation's share of a step, which any two builds can be compared by.
Finding StepByOperation(Jobs& jobs);
// A few steps of a thousand wide layers, on all GPUs.
Finding Deep(Jobs& jobs);
// What a language model loses on one GPU by taking a long window in slices.
Finding SliceSpeed(Jobs& jobs);

}  // namespace deeppipe::verdict
