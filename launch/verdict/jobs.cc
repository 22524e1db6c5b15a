#include "launch/verdict/jobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <future>
#include <set>
#include <sstream>
#include <system_error>
#include <utility>

#include "engine/input.h"
#include "parallel/comm/gpu_choice.h"
#include "runtime/error.h"
#include "train/training_run.h"

namespace deeppipe::verdict {
namespace {

namespace fs = std::filesystem;

constexpr double kTimeoutSeconds = 40;  // So that a silent peer is named before the time is up.

// With its launcher's variables, a child would take itself for one of the ranks. Those that say
// where a bundled Open MPI lies stay.
bool IsInherited(std::string_view variable) {
  const std::string_view name = variable.substr(0, variable.find('='));
  const bool of_launcher =
      name.starts_with("OMPI_") || name.starts_with("PMI") || name.starts_with("SLURM_");
  return !of_launcher || name.ends_with("_component_path") || name.ends_with("_PREFIX");
}

// Our own error message if there is one, and otherwise the last line.
std::string TellingLine(const std::string& output) {
  constexpr std::string_view kOurs = "deeppipe: error: ";
  std::istringstream lines(output);
  std::string last;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kOurs)) return line.substr(kOurs.size());
    if (!line.empty()) last = line;
  }
  return last;
}

}  // namespace

Words Join(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::string After(const std::string& text, std::string_view marker) {
  const size_t found = text.rfind(marker);
  if (found == std::string::npos) return "";
  const size_t first = found + marker.size();
  return text.substr(first, text.find('\n', first) - first);
}

void Ending::Require() const {
  if (status == 0) return;
  const bool late = status == kTimedOut || status == kKilled;
  throw std::runtime_error(fmt::format(
      "{}; see {}",
      late ? "out of time, or killed" : fmt::format("status {}: {}", status, TellingLine(output)),
      log.string()));
}

Jobs::Jobs(World& world, Options options) : world_(world), options_(std::move(options)) {
  world.set_timeout_seconds(kTimeoutSeconds);
  try {
    FindGpus();
  } catch (const SharedError& error) {
    no_gpu_ = error.what();
  }
}

// They are large, and the findings say all that they showed.
Jobs::~Jobs() {
  std::error_code ignored;
  for (const auto& [name, ending] : endings_) fs::remove(GradientsOf(options_.out / name), ignored);
  if (!scratch_.empty()) fs::remove_all(scratch_, ignored);
}

const fs::path& Jobs::Scratch() {
  if (!scratch_.empty()) return scratch_;
  std::string name = options_.out / "scratch-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot create " + name);
  }
  return scratch_ = name;
}

void Jobs::FindGpus() {
  const CudaDevices devices = FindCudaDevices();
  const int own = ChooseGpu(world_, devices, /*share_gpu=*/true);
  std::string lines;
  for (int ordinal = 0; ordinal < std::ssize(devices.bus_ids); ++ordinal) {
    if (world_.size() > 1 && ordinal != own) continue;
    ordinals_.push_back(ordinal);
    lines += fmt::format("{} {}\n", world_.host(world_.rank()), devices.bus_ids[ordinal]);
  }
  std::set<std::string> gpus;
  for (const std::string& gathered : world_.AllGather(lines, "the list of GPUs")) {
    std::istringstream stream(gathered);
    for (std::string line; std::getline(stream, line);) gpus.insert(line);
  }
  gpus_.assign(gpus.begin(), gpus.end());
}

int Jobs::world_size() const {
  return world_.size() > 1 ? world_.size() : std::max(static_cast<int>(gpus_.size()), 2);
}

void Jobs::Allow(int seconds, bool with_leftover) {
  const auto now = std::chrono::steady_clock::now();
  deadline_ = (with_leftover ? std::max(deadline_, now) : now) + std::chrono::seconds(seconds);
}

double Jobs::SecondsLeft() const {
  const std::chrono::duration<double> left = deadline_ - std::chrono::steady_clock::now();
  return std::max(left.count(), 1.0);
}

std::vector<Ending> Jobs::RunAtOnce(const std::map<std::string, Words>& commands,
                                    double share) const {
  std::vector<std::future<Ending>> running;
  for (const auto& [name, command] : commands) {
    const Process process = {.command = command,
                             .log = options_.out / (name + ".log"),
                             .inherits = IsInherited,
                             .timeout_seconds = share * SecondsLeft()};
    running.push_back(std::async(std::launch::async, [process] {
      return Ending{RunProcess(process), process.log};
    }));
  }
  std::vector<Ending> endings;
  world_.AwaitUser([&] {
    for (std::future<Ending>& ending : running) endings.push_back(ending.get());
  });
  return endings;
}

const Ending& Jobs::Run(const std::string& name, const Words& command, double share) {
  if (!endings_.contains(name)) endings_[name] = RunAtOnce({{name, command}}, share).front();
  return endings_[name];
}

fs::path Jobs::GradientsOf(const fs::path& run) { return run / "gradients.safetensors"; }

Words Jobs::KeysOf(const Job& job) {
  return Join({fmt::format("train.save={}", !job.saved_in.empty()), "runtime.share_gpu=true",
               fmt::format("runtime.timeout_seconds={}", kTimeoutSeconds)},
              job.keys);
}

fs::path Jobs::FolderOf(const Job& job) const {
  return job.saved_in.empty() ? options_.out / job.name : job.saved_in;
}

fs::path Jobs::TrainAsChild(Words launcher, const Job& job) {
  const fs::path run = FolderOf(job);
  Words command =
      Join(std::move(launcher), {job.beside ? options_.beside : ThisProgram().string(), "train",
                                 "--data=" + job.data, "--out=" + run.string()});
  if (job.gradients) command.push_back("--gradients=" + GradientsOf(run).string());
  const Ending& ending = Run(job.name, Join(std::move(command), KeysOf(job)));
  if (ending.status == kExitBadInput) throw Refused(TellingLine(ending.output));
  ending.Require();
  return run;
}

fs::path Jobs::TrainAlone(const Job& job) { return TrainAsChild({}, job); }

fs::path Jobs::TrainOnAll(const Job& job) {
  if (world_.size() == 1) {
    return TrainAsChild({"mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
                         "--mca", "plm_rsh_agent", "false", "-n", std::to_string(world_size())},
                        job);
  }
  // A process can join MPI only once, so under a launcher these very ranks train.
  TrainingRequest request = {
      .data = job.data, .out = FolderOf(job), .stop_requested = [&] { return SecondsLeft() <= 1; }};
  if (job.gradients) request.gradients = GradientsOf(request.out);
  request.config = ReadConfig("", KeysOf(job));
  endings_[job.name] = {};
  TrainingOutcome outcome = TrainingOutcome::kFinished;
  try {
    outcome = RunTraining(world_, request);
  } catch (const SharedError& error) {
    if (error.bad_input()) throw Refused(error.what());
    throw;
  } catch (const std::exception& error) {
    throw RanksOutOfStep(error.what());
  }
  if (outcome == TrainingOutcome::kStopped) throw std::runtime_error("out of time");
  return request.out;
}

}  // namespace deeppipe::verdict
