#include "store/checkpoint_list.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "store/checkpoint.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void RefuseEmpty(const fs::path& run) {
  std::error_code absent;
  if (fs::exists(run / "config.json", absent)) {
    throw UserError("{0} is an exported model; make a run of it with `deeppipe import --from={0}`",
                    run.string());
  }
  throw UserError("{} holds no checkpoint; name the --out folder of `deeppipe train`",
                  run.string());
}

std::string StepsOf(std::span<const ListedCheckpoint> list) {
  constexpr size_t kMostShown = 20;
  std::vector<int64_t> steps;
  for (const ListedCheckpoint& listed : list.first(std::min(list.size(), kMostShown))) {
    steps.push_back(listed.progress.step());
  }
  return fmt::format("{}{}", fmt::join(steps, ", "), list.size() > kMostShown ? " and more" : "");
}

const ListedCheckpoint& Named(const CheckpointChoice& choice,
                              std::span<const ListedCheckpoint> list) {
  const std::string& which = choice.which;
  if (which == "last" && !list.empty()) return list.front();
  if (which == "best") {
    const auto validated =
        std::ranges::find_if(list, [](auto& each) { return each.progress.has_valid_nll(); });
    if (validated != list.end()) {
      if (const auto* best = BestOf(list, Yardstick::Of(validated->progress))) return *best;
    }
    throw UserError(
        "no checkpoint of {} has been validated, so none is the best; use --checkpoint=last",
        choice.run.string());
  }
  int64_t step = -1;
  const auto [end, error] = std::from_chars(which.data(), which.data() + which.size(), step);
  for (const ListedCheckpoint& listed : list) {
    if (end == which.data() + which.size() && listed.progress.step() == step) return listed;
  }
  throw UserError(
      "--checkpoint cannot be \"{}\"; write best, last, or a step of which {} has a whole "
      "checkpoint: {}",
      which, choice.run.string(), StepsOf(list));
}

// A checkpoint whose manifest is damaged may be the very one that was asked for.
void RefuseUnlisted(std::span<const fs::path> all, std::span<const ListedCheckpoint> list) {
  std::set<fs::path> unlisted(all.begin(), all.end());
  for (const ListedCheckpoint& listed : list) unlisted.erase(listed.folder);
  for (const fs::path& folder : unlisted) {
    if (!fs::exists(folder)) continue;
    throw UserError(
        "the manifest of {} is damaged; move that checkpoint out of the run, or name one step",
        folder.string());
  }
}

}  // namespace

std::vector<ListedCheckpoint> ReadCheckpointList(const fs::path& run) {
  std::map<fs::path, proto::Progress> read;
  std::vector<ListedCheckpoint> list;
  // A live run removes a checkpoint only after it has added a newer one.
  for (bool changed = true; std::exchange(changed, false);) {
    list.clear();
    for (const fs::path& folder : ListCheckpoints(run)) {
      try {
        if (!read.contains(folder)) read.emplace(folder, ReadManifest(folder).progress());
        list.push_back({folder, read[folder]});
      } catch (const DamagedCheckpoint&) {
        changed = changed || !fs::exists(fs::symlink_status(folder));
      }
    }
  }
  return list;
}

std::optional<Yardstick::Cost> Yardstick::CostOf(const proto::Progress& progress) const {
  const double nll = progress.valid_nll();
  if (!progress.has_valid_nll() || !std::isfinite(nll)) return std::nullopt;
  if (progress.has_valid_fingerprint() && progress.valid_fingerprint() != valid_fingerprint) {
    return std::nullopt;
  }
  const auto measure = ChoiceOf<proto::TrainConfig::Measure>(best_by);
  if (measure == proto::TrainConfig::NLL) return Cost(nll, nll);
  const bool by_chrf = measure == proto::TrainConfig::CHRF;
  if (!(by_chrf ? progress.has_valid_chrf() : progress.has_valid_bleu())) return std::nullopt;
  return Cost(-(by_chrf ? progress.valid_chrf() : progress.valid_bleu()), nll);
}

const ListedCheckpoint* BestOf(std::span<const ListedCheckpoint> list, const Yardstick& yardstick) {
  const ListedCheckpoint* best = nullptr;
  for (const ListedCheckpoint& listed : list) {
    const std::optional<Yardstick::Cost> cost = yardstick.CostOf(listed.progress);
    if (cost && (best == nullptr || cost <= yardstick.CostOf(best->progress))) best = &listed;
  }
  return best;
}

std::vector<fs::path> Surplus(std::span<const ListedCheckpoint> list, int keep,
                              int64_t sound_step) {
  std::set<Yardstick> yardsticks;
  for (const ListedCheckpoint& listed : list) {
    if (listed.progress.has_valid_fingerprint()) yardsticks.insert(Yardstick::Of(listed.progress));
  }
  if (yardsticks.empty()) yardsticks.emplace();
  std::set<const ListedCheckpoint*> special;
  for (const Yardstick& yardstick : yardsticks) special.insert(BestOf(list, yardstick));
  const auto sound =
      std::ranges::find_if(list, [&](auto& each) { return each.progress.step() <= sound_step; });
  if (sound != list.end()) special.insert(&*sound);

  std::vector<fs::path> surplus;
  int periodic = 0;
  for (int age = 0; age < std::ssize(list); ++age) {
    const ListedCheckpoint& listed = list[age];
    const bool in_series = listed.progress.periodic() && ++periodic <= keep;
    if (!in_series && age >= std::min(keep, 2) && !special.contains(&listed))
      surplus.push_back(listed.folder);
  }
  return surplus;
}

std::vector<fs::path> Choose(const CheckpointChoice& choice, std::span<const fs::path> damaged) {
  const std::vector<fs::path> all = ListCheckpoints(choice.run);
  if (all.empty()) RefuseEmpty(choice.run);
  if (choice.falls_back()) {
    for (const fs::path& folder : all) {
      if (std::ranges::find(damaged, folder) == damaged.end()) return {folder};
    }
    return {};
  }
  if (choice.average < 1) throw UserError("--average must be at least 1");
  const std::vector<ListedCheckpoint> list = ReadCheckpointList(choice.run);
  const ListedCheckpoint& end = Named(choice, list);
  std::vector<fs::path> chosen = {end.folder};
  for (const ListedCheckpoint& listed : std::span(list).subspan(&end - list.data() + 1)) {
    const bool trained = listed.progress.step() > 0;
    if (listed.progress.periodic() && trained && std::ssize(chosen) < choice.average)
      chosen.push_back(listed.folder);
  }
  if (choice.which == "best" || choice.average > 1) RefuseUnlisted(all, list);
  if (std::ssize(chosen) == choice.average) return chosen;
  throw UserError(
      "--average={}, but up to step {}, {} holds {} checkpoint(s) to average. Only periodic ones "
      "count, and train.keep_checkpoints sets how many of those a run keeps",
      choice.average, end.progress.step(), choice.run.string(), chosen.size());
}

}  // namespace deeppipe
