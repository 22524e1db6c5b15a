#include "study/forecast/submission.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <vector>

#include "engine/planning/costs.h"
#include "runtime/io/checksum.h"
#include "runtime/io/process.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

// The build's folder lies beside launch/, and an installed program's beside share/.
fs::path ScriptBeside(const fs::path& program) {
  const fs::path root = program.parent_path().parent_path();
  const fs::path built = root / "launch/train_srun.sbatch";
  return fs::exists(built) ? built : root / "share/deeppipe/slurm/train_srun.sbatch";
}

// From the current folder, if it lies below that.
std::string Shortest(const fs::path& path) {
  const fs::path relative = path.lexically_proximate(fs::current_path());
  return *relative.begin() == ".." || !relative.has_parent_path() ? path : relative;
}

std::string Quoted(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-+=.,/:").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

// The same job gets the same folder, and so resumes, and any other job gets another.
std::string RunFolderFor(const ForecastRequest& request, const JobArguments& arguments) {
  const std::string identity = fmt::format("{}\n{}\n{}", ToText(request.workload.config),
                                           arguments.data, request.world_size);
  const std::string stem = fs::path(arguments.config).stem();
  return fmt::format("runs/{}-{:08x}", stem.empty() ? "run" : stem,
                     Crc32(std::as_bytes(std::span(identity))));
}

}  // namespace

std::string SbatchLine(const ForecastRequest& request, const JobArguments& arguments,
                       const std::optional<Split>& split) {
  const proto::Config& config = request.workload.config;
  const Allotment share = Allot(request.cluster, config.runtime(), request.world_size);
  const fs::path program = ThisProgram();
  std::vector<std::string> words = {
      "DEEPPIPE=" + Quoted(Shortest(program)),
      "CONFIG=" + Quoted(arguments.config.empty() ? "/dev/null" : arguments.config)};
  words.push_back("DATA=" + Quoted(arguments.data.empty() ? "data" : arguments.data));
  words.push_back("RUN=" + Quoted(RunFolderFor(request, arguments)));
  words.push_back(fmt::format("sbatch --nodes={} --ntasks={} --ntasks-per-node={}",
                              CeilDiv(request.world_size, share.ranks_per_host), request.world_size,
                              share.ranks_per_host));
  words.push_back(OnGpu(request.cluster)
                      ? fmt::format("--gres=gpu:{}", share.ranks_per_host)
                      : fmt::format("--gres=none --cpus-per-task={}", share.threads));
  words.push_back(Quoted(Shortest(ScriptBeside(program))));
  if (!arguments.cluster.empty()) words.push_back(Quoted("--cluster=" + arguments.cluster));
  const std::string changes = split ? split->KeysBeside(config) : "";
  for (const std::string& assignment : arguments.overrides) {
    const std::string key = assignment.substr(0, assignment.find('=') + 1);
    // With a corpus of sentences, only planning has a use for a length.
    const Corpus& corpus = request.workload.corpus;
    if (key == "train.sequence_tokens=" && !corpus.synthetic() && !corpus.info.documents())
      continue;
    if (changes.find(key) == std::string::npos) words.push_back(Quoted(assignment));
  }
  if (split) words.push_back(changes);
  return fmt::format("{}", fmt::join(words, " "));
}

}  // namespace deeppipe
