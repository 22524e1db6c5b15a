// `deeppipe verdict`
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <set>
#include <sstream>

#include "engine/messages.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "launch/verdict/kernels/measure.h"
#include "launch/verdict/learning.h"
#include "launch/verdict/parts.h"
#include "launch/verdict/report.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

DEFINE_string(beside, "", "");
DEFINE_string(measure, "", "");
DEFINE_string(operations, "", "");
DEFINE_string(parts, "", "");
DEFINE_string(peer, "", "");
DEFINE_bool(tiny, false, "");

namespace deeppipe::verdict {
namespace {

constexpr std::string_view kAllTuning = "tune";

// Those that `names` lists with commas, or else all but those of tuning.
std::vector<Part> ChosenParts(const std::string& names) {
  std::vector<std::string_view> known;
  for (const Part& part : Parts()) known.push_back(part.name);
  known.push_back(kAllTuning);
  std::set<std::string, std::less<>> wanted;
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) {
    if (std::ranges::find(known, name) == known.end()) {
      throw UserError("--parts names \"{}\"; the parts are {}", name, fmt::join(known, ", "));
    }
    wanted.insert(name);
  }
  std::vector<Part> parts;
  std::ranges::copy_if(Parts(), std::back_inserter(parts), [&](const Part& part) {
    return wanted.contains(part.name) ||
           (part.kind == Kind::kTuning ? wanted.contains(kAllTuning) : names.empty());
  });
  return parts;
}

Finding Attempt(const Part& part, Jobs& jobs, Report& report) {
  try {
    return part.kind == Kind::kTuning && !jobs.is_coordinator() ? Finding() : part.run(jobs);
  } catch (const RanksOutOfStep& error) {
    report.Set(part.name, {Status::kFailed, error.what()});
    throw;
  } catch (const std::exception& error) {
    return {Status::kFailed, error.what()};
  }
}

// The coordinator's, unless another rank failed.
Finding Agree(World& world, Finding own) {
  const std::vector<std::string> failures =
      world.AllGather(own.status == Status::kFailed ? own.detail : "", "a part of the verdict");
  for (int rank = 1; rank < world.size() && own.status != Status::kFailed; ++rank) {
    if (!failures[rank].empty()) own = {Status::kFailed, world.Name(rank) + ": " + failures[rank]};
  }
  return own;
}

int Verdict(const Invocation& invocation) {
  World& world = invocation.world;
  if (!FLAGS_measure.empty()) {
    world.Together([&] { Measure(FLAGS_measure, FLAGS_tiny); }, "the kernels to be measured");
    return 0;
  }
  const Options options = {.out = FLAGS_out.empty() ? "deeppipe-verdict" : FLAGS_out,
                           .operations = FLAGS_operations,
                           .peer = FLAGS_peer,
                           .beside = FLAGS_beside,
                           .data = FLAGS_data,
                           .tiny = FLAGS_tiny};
  std::vector<Part> parts;
  world.Together(
      [&] {
        parts = ChosenParts(FLAGS_parts);
        if (!options.data.empty()) CheckLearningCorpus(options.data);
      },
      "the verdict's flags to be checked");
  Report report;
  world.Together(
      [&] {
        world.is_coordinator() ? report.WriteTo(options.out) : CreateOutputFolder(options.out);
      },
      "the verdict's folder");
  Jobs jobs(world, options);
  for (const Part& part : parts) report.Set(part.name, {Status::kSkipped, "not reached"});

  if (jobs.no_gpu().empty()) {
    Say(world, "verdict: loading the libraries");
    WarmLibraries(jobs);
    Agree(world, {});
  }
  for (const Part& part : parts) {
    if (part.kind != Kind::kSetUp && !jobs.no_gpu().empty()) {
      report.Set(part.name, {Status::kSkipped, "no GPU"});
      continue;
    }
    Say(world, "verdict: {}", part.name);
    // What the files say if the launcher ends the job.
    report.Set(part.name, {Status::kFailed, "the job ended during this part"});
    jobs.Allow(part.seconds, /*with_leftover=*/part.kind != Kind::kTuning);
    const auto start = std::chrono::steady_clock::now();
    const Finding finding = Agree(world, Attempt(part, jobs, report));
    report.Set(part.name, finding,
               std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  if (world.is_coordinator()) fmt::print("{}", report.Table());
  // A launcher ends every rank once one has failed.
  std::fflush(stdout);
  const bool clean = !world.Broadcast(report.clean() ? "clean" : "", "the verdict").empty();
  if (!jobs.no_gpu().empty()) throw SharedError(jobs.no_gpu(), /*bad_input=*/true);
  return clean ? 0 : 1;
}

const CommandRegistration kVerdict({
    .name = "verdict",
    .summary = "Test and time the GPUs of a machine or a cluster, in up to 15 minutes.",
    .example = "srun --mpi=pmix deeppipe verdict --out=checked",
    .flags = {{"out", "DIR", "For verdict.txt, verdict.json and the logs (deeppipe-verdict)."},
              {"data", "DIR",
               "Prepared pairs for 1,000 layers to learn from, in place of the demo's."},
              {"parts", "A,B",
               "Run only these parts, named as in its table. `tune` is the tuning run."},
              {"operations", "FILE", "The operation tests: build/tests/cuda/gpu_test."},
              {"peer", "FILE", "The script that times PyTorch: tools/benchmarks/gpu_peer.py."},
              {"beside", "FILE", "Another build of deeppipe, to time beside this one."},
              {"measure", "GROUP", "Only measure one group of kernels, and print JSON lines."},
              {"tiny", "", "Use tiny models. It checks the set-up, and its speeds mean nothing."}},
    .ranks = Ranks::kAll,
    .run = Verdict,
});

}  // namespace
}  // namespace deeppipe::verdict
