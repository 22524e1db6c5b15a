// Turns the keys that a user wrote into the job's final config, and opens the job's data.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "data/batching/batcher.h"
#include "data/corpus.h"
#include "proto/config.pb.h"
#include "store/stored_run.h"

namespace deeppipe {

// The keys that the user set: those of `file`, if one is named, and then the overrides. Throws
// UserError.
proto::Config ReadConfig(const std::string& file, std::span<const std::string> overrides);

// The name that stands for random tokens, in place of a prepared corpus.
inline constexpr std::string_view kSynthetic = "synthetic";
// Throws UserError if that name could also mean a corpus in `folder`.
void RefuseCorpusNamedSynthetic(const std::filesystem::path& folder);

struct Input {
  proto::Config config;
  Corpus corpus;
};

// No side of an example is longer than this, and nor is the length that planning assumes.
int LongestSequence(const Corpus& corpus, const proto::TrainConfig& train);

// What a batcher packs for a step. Where micro-batches are slices, that is their whole windows.
BatchShape BatchShapeOf(const proto::TrainConfig& train);

// "8 micro-batches of 256 tokens", or "2 window(s) of 4096 tokens, in 16 slices of 512".
std::string DescribeStep(const proto::TrainConfig& train);

// Whether the job's windows could flow through the pipeline in slices.
bool CanBeSliced(const proto::Config& config, const Corpus& corpus);

// The beam with which validation translates, or 0 if it does not.
int ValidationBeam(const proto::Config& config);
// The tokens on a side that validation must hold, so that no pair is left out and no translation is
// cut short. It is 0 if the run does not validate.
int LongestValidated(const proto::Config& config, const Corpus& corpus);

// The checkpoint whose weights a job starts with, if there is one.
struct StartingPoint {
  StoredRun* stored = nullptr;
  bool resumes = false;         // If not, the job is a new run that takes only the weights.
  bool only_evaluates = false;  // It takes the run's keys as a resume does, on any corpus.
};

// Settles the job's config, which is only read from then on. It lays the keys over the
// checkpoint's, takes the sizes of the vocabulary and of a micro-batch from the data and the
// device, and checks that all three agree. `data` is a list of prepared corpora, or "synthetic".
// Throws UserError.
Input ResolveInput(const proto::Config& keys, const std::string& data, bool on_gpu,
                   const StartingPoint& start = {});

// The same for a job that is only described, and never built. It follows `train.init_from`. If
// `data` is empty, the job is taken to have synthetic data of the kind that its model reads.
Input DescribeInput(const proto::Config& keys, const std::string& data, bool on_gpu);

}  // namespace deeppipe
