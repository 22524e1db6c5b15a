#include "launch/verdict/peers.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>

namespace deeppipe::verdict {
namespace {

constexpr int kCannotRun = 77;
constexpr std::string_view kEager = "torchscale";
// The others are compiled, and are named after their attention.
constexpr std::array<std::string_view, 4> kPeers = {"varlen", kEager, "flex", "bucketed"};

Words CommandOf(const Jobs& jobs, std::string_view peer, const Shape& shape, int layers) {
  return {"python3",
          jobs.options().peer,
          std::string(peer),
          std::to_string(layers),
          std::to_string(shape.hidden),
          std::to_string(shape.ffn),
          std::to_string(shape.heads),
          fmt::format("--step_tokens={}", shape.tokens * shape.microbatches)};
}

// One layer fills the compiler's cache for any depth. Nothing is timed meanwhile.
std::vector<Ending> CompileAtOnce(const Jobs& jobs, std::string_view part, const Shape& shape) {
  std::map<std::string, Words> commands;
  for (const std::string_view peer : kPeers) {
    commands[fmt::format("{}-{}-compiling", part, peer)] = CommandOf(jobs, peer, shape, 1);
  }
  return jobs.RunAtOnce(commands, /*share=*/0.4);
}

}  // namespace

void AddPeers(Jobs& jobs, std::string_view part, const Shape& shape, double our_tokens,
              Finding& finding) {
  if (jobs.options().peer.empty()) {
    finding.detail += "; no peer without --peer";
    return;
  }
  const std::vector<Ending> compiled = CompileAtOnce(jobs, part, shape);
  if (std::ranges::all_of(compiled, [](const Ending& ending) {
        return ending.status == kCannotRun || ending.status == Ending::kNoSuchProgram;
      })) {
    finding.detail += "; no peer: see " + compiled.front().log.string();
    return;
  }
  std::map<std::string_view, double> rates;
  for (const std::string_view peer : kPeers) {
    const Ending& ending =
        jobs.Run(fmt::format("{}-{}", part, peer), CommandOf(jobs, peer, shape, shape.layers),
                 /*share=*/peer == kPeers.back() ? 1 : 0.5);
    // The script prints its best so far after each size of batch.
    const std::string best = After(ending.output, "best target tokens/s: ");
    if (!best.empty()) rates[peer] = std::stod(best);
    finding.table.push_back(
        {{"peer", peer},
         {"tokens_per_second", best.empty() ? Measurement() : Measurement(rates[peer])},
         {"finished", ending.status == 0},
         {"log", ending.log.filename().string()}});
  }
  if (rates.empty()) {
    finding.detail += "; no peer gave a speed";
    return;
  }
  const auto [best, tokens] =
      *std::ranges::max_element(rates, {}, [](auto& one) { return one.second; });
  finding.figures["best_peer_tokens_per_second"] = tokens;
  finding.figures["ratio"] = our_tokens / tokens;
  finding.detail +=
      fmt::format("; {:.2f}x the best of {} peer(s), {}", our_tokens / tokens, rates.size(), best);
  if (!rates.contains(kEager)) return;
  finding.figures["torchscale_tokens_per_second"] = rates[kEager];
  finding.detail += fmt::format(", and {:.2f}x torchscale", our_tokens / rates[kEager]);
}

}  // namespace deeppipe::verdict
