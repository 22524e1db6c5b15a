#include "launch/verdict/learning.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "data/corpus.h"
#include "launch/verdict/runs.h"
#include "launch/verdict/shape.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe::verdict {
namespace {

namespace fs = std::filesystem;

// In nats a token. A model that ignores its source gains nothing, however low its loss is.
// The user's text may be far harder than the demo's, and that is no fault of the GPU.
constexpr double kLeastGainOnTheDemo = 1;
constexpr double kLeastGainOnOtherText = 0.25;
constexpr size_t kShownTranslations = 3;

// The build writes the demo's text, and packs each file with gzip.
constexpr unsigned char kTrainGerman[] = {
#include "demo/train.de.inc"
};
constexpr unsigned char kTrainEnglish[] = {
#include "demo/train.en.inc"
};
constexpr unsigned char kValidGerman[] = {
#include "demo/valid.de.inc"
};
constexpr unsigned char kValidEnglish[] = {
#include "demo/valid.en.inc"
};

void Unpack(const fs::path& file, std::span<const unsigned char> bytes) {
  WriteFile(file, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

// A tiny model has time to learn only a few of the demo's words.
fs::path PrepareDemo(Jobs& jobs) {
  const fs::path folder = jobs.Scratch();
  const auto prepare = [&](const std::string& name, const char* train, const char* valid,
                           const std::string& vocabulary) {
    jobs.Run(fmt::format("prepare-{}-{}", name, jobs.world().rank()),
             {ThisProgram(), "prepare", "--langs=de-en", "--train=" + (folder / train).string(),
              "--valid=" + (folder / valid).string(), vocabulary,
              "--out=" + (folder / name).string()})
        .Require();
    return folder / name;
  };
  Unpack(folder / "train.de.gz", kTrainGerman);
  Unpack(folder / "train.en.gz", kTrainEnglish);
  Unpack(folder / "valid.de.gz", kValidGerman);
  Unpack(folder / "valid.en.gz", kValidEnglish);
  if (!jobs.options().tiny) return prepare("demo", "train", "valid", "--vocab_size=600");
  const fs::path demo = prepare("demo", "valid", "valid", "--vocab_size=300");
  WriteFile(folder / "words.de", "Hund\nKatze\nKind\nBall\n");
  WriteFile(folder / "words.en", "dog\ncat\nchild\nball\n");
  return prepare("words", "words", "words", "--spm=" + (demo / "spm.model").string());
}

// At this width, a GPU's time goes on launching kernels, so a step has few and large micro-batches.
Shape ShapeFor(const Jobs& jobs) {
  if (!jobs.options().tiny) {
    return {.layers = 500, .hidden = 64, .ffn = 128, .heads = 2, .vocabulary = 0, .steps = 300};
  }
  return {.layers = (jobs.pipeline_size() + 1) / 2,
          .hidden = 16,
          .ffn = 16,
          .heads = 1,
          .vocabulary = 0,
          .tokens = 12,
          .steps = 100};
}

Words KeysFor(const Jobs& jobs, const Shape& shape) {
  const Words keys = {"model.dropout=0",
                      "train.label_smoothing=0",
                      "optimizer.schedule=cosine",
                      "train.valid_beam=1",
                      jobs.options().tiny ? "optimizer.lr=0.02" : "optimizer.lr=0.003",
                      fmt::format("optimizer.warmup_steps={}", shape.steps / 3),
                      fmt::format("train.validate_every={}", shape.steps)};
  // One GPU holds a pipeline of two stages.
  return Join(Join(shape.Keys(), keys),
              {jobs.pipeline_size() == 1 ? "pipeline.schedule=zb_v" : "pipeline.schedule=1f1b"});
}

double NumberIn(const Measurement& line, const char* key) {
  return line.contains(key) && line[key].is_number() ? line[key].get<double>() : NAN;
}

}  // namespace

void CheckLearningCorpus(const std::string& folder) {
  const Corpus corpus = OpenCorpus(folder);
  if (corpus.info.parallel() && corpus.valid && corpus.valid->size() > 1) return;
  throw UserError(
      "--data={} cannot show that a model reads its source; prepare pairs of sentences with "
      "--valid, or leave --data out",
      folder);
}

Finding Learning(Jobs& jobs) {
  const Shape shape = ShapeFor(jobs);
  Job job = {.name = "learning", .keys = KeysFor(jobs, shape), .data = jobs.options().data};
  if (job.data.empty()) {
    // A rank that failed alone would leave the others waiting in the training job.
    std::string error;
    try {
      job.data = PrepareDemo(jobs).string();
    } catch (const std::exception& failure) {
      error = failure.what();
    }
    if (jobs.world().FirstRank(!error.empty(), "the demo's text")) {
      return {error.empty() ? Status::kSkipped : Status::kFailed, error};
    }
  }
  const fs::path run = jobs.TrainInPipeline(job);
  if (!jobs.is_coordinator()) return {};

  const Measurement last = LastMetrics(run);
  const double gain = NumberIn(last, "source_gain");
  const double loss = NumberIn(last, "valid_nll");
  const double baseline = NumberIn(last, "valid_nll_baseline");
  const double chrf = NumberIn(last, "valid_chrf");
  const double least = jobs.options().data.empty() ? kLeastGainOnTheDemo : kLeastGainOnOtherText;
  Finding finding = {
      gain >= least ? Status::kPassed : Status::kFailed,
      fmt::format("{} on {} rank(s), {} steps on {}: source gain {:.2f} (at least {}), loss {:.2f} "
                  "where counting pieces gives {:.2f}, chrF {:.1f}",
                  shape.Name(), jobs.pipeline_size(), ReadSteps(run).size(),
                  jobs.options().data.empty() ? "the demo's text" : job.data, gain, least, loss,
                  baseline, chrf),
      {{"source_gain", gain},
       {"valid_nll", loss},
       {"valid_nll_baseline", baseline},
       {"valid_chrf", chrf}}};
  for (const Measurement& sample : last.value("valid_samples", Measurement::array())) {
    if (finding.table.size() < kShownTranslations) finding.table.push_back(sample);
  }
  return finding;
}

}  // namespace deeppipe::verdict
