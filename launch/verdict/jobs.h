// Runs the programs and the training jobs with which `deeppipe verdict` tests a machine, each under
// a time limit.
#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/comm/world.h"
#include "runtime/cuda/cuda.h"
#include "runtime/io/process.h"

namespace deeppipe::verdict {

using Words = std::vector<std::string>;

Words Join(Words first, const Words& second);
// The rest of the last line that has `marker`, or nothing.
std::string After(const std::string& text, std::string_view marker);

struct Options {
  std::filesystem::path out;
  std::string operations;
  std::string peer;
  std::string beside;  // Another build of this program.
  std::string data;    // A prepared corpus of pairs.
  bool tiny = false;
};

// A job on the launcher's ranks failed on some of them only, so they cannot go on together.
struct RanksOutOfStep : std::runtime_error {
  using runtime_error::runtime_error;
};

// Thrown when training exits with status 2, as it does for a model that does not fit.
struct Refused : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Ending : ProcessResult {
  std::filesystem::path log;

  // Throws an error that quotes the log, unless the status is 0.
  void Require() const;
};

// A run of `train`. Its log takes its name.
struct Job {
  std::string name;
  Words keys;
  bool gradients = false;  // Keep the last step's.
  bool beside = false;     // The other build runs it.
  std::string data = "synthetic";
  // The folder in which it resumes and saves. Without one it saves nothing, and its folder takes
  // its name.
  std::filesystem::path saved_in;
};

class Jobs {
 public:
  // A collective.
  Jobs(World& world, Options options);
  ~Jobs();
  Jobs(const Jobs&) = delete;
  Jobs& operator=(const Jobs&) = delete;

  World& world() const { return world_; }
  bool is_coordinator() const { return world_.is_coordinator(); }
  const Options& options() const { return options_; }
  // Why some rank has no GPU. Empty if all have one.
  const std::string& no_gpu() const { return no_gpu_; }
  // Those that this process tests: its own under a launcher, and otherwise all that it sees.
  const std::vector<int>& ordinals() const { return ordinals_; }
  // "host bus-id", for each GPU of the whole job.
  const Words& gpus() const { return gpus_; }
  // How many TrainOnAll uses: the launcher's, or else one for each GPU and at least two.
  int world_size() const;
  // How many TrainInPipeline uses. Two that shared a lone GPU would only slow each other.
  int pipeline_size() const { return world_.size() == 1 && gpus_.size() == 1 ? 1 : world_size(); }
  // A new folder of this rank's own, which is removed at the end.
  const std::filesystem::path& Scratch();

  // Moves the deadline. A part may get the time that earlier ones left, but never pays for theirs.
  void Allow(int seconds, bool with_leftover);
  double SecondsLeft() const;

  // Runs programs outside the launcher's job. Each one's log takes its name. They may use
  // `share` of the time that is left.
  std::vector<Ending> RunAtOnce(const std::map<std::string, Words>& commands,
                                double share = 1) const;
  // This runs once for each name.
  const Ending& Run(const std::string& name, const Words& command, double share = 1);

  // These return the run's folder, and throw if the job fails. A job runs once for each name.
  std::filesystem::path TrainAlone(const Job& job);
  // A collective. Only the coordinator's folder has results.
  std::filesystem::path TrainOnAll(const Job& job);
  // Likewise, for a job that must be fast.
  std::filesystem::path TrainInPipeline(const Job& job) {
    return pipeline_size() == 1 ? TrainAlone(job) : TrainOnAll(job);
  }

  const std::string& OutputOf(const Job& job) const { return endings_.at(job.name).output; }
  static std::filesystem::path GradientsOf(const std::filesystem::path& run);

 private:
  void FindGpus();
  static Words KeysOf(const Job& job);
  std::filesystem::path FolderOf(const Job& job) const;
  std::filesystem::path TrainAsChild(Words launcher, const Job& job);

  World& world_;
  Options options_;
  std::chrono::steady_clock::time_point deadline_ = std::chrono::steady_clock::now();
  std::string no_gpu_;
  std::vector<int> ordinals_;
  Words gpus_;
  std::map<std::string, Ending> endings_;  // By name.
  std::filesystem::path scratch_;
};

}  // namespace deeppipe::verdict
