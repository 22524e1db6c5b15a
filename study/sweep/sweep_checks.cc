#include "study/sweep/sweep_checks.h"

#include <map>
#include <set>
#include <utility>

#include "runtime/error.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

void CheckHold(const SweepPoints& swept) {
  const proto::Sweep& sweep = swept.sweep;
  const auto check = [&](proto::Sweep::Hold hold, const char* key, bool given, bool needed) {
    if (given && swept.hold() != hold)
      throw UserError("`{}` needs hold: \"{}\"", key, WordOf(hold));
    if (!given && needed && swept.hold() == hold) {
      throw UserError("hold: \"{}\" needs `{}`", WordOf(hold), key);
    }
  };
  check(proto::Sweep::PARAMETERS, "parameters", sweep.has_parameters(), false);
  check(proto::Sweep::LAYERS_PER_RANK, "layers_per_rank", sweep.has_layers_per_rank(), true);
  check(proto::Sweep::MEMORY, "memory_gib", sweep.has_memory_gib(), true);
  if (swept.hold() == proto::Sweep::PARAMETERS && !sweep.width().empty()) {
    throw UserError("hold: \"parameters\" chooses the width; leave out `width`");
  }
  if (swept.hold() == proto::Sweep::LAYERS_PER_RANK && !sweep.ranks().empty()) {
    throw UserError("hold: \"layers_per_rank\" chooses the ranks; leave out `ranks`");
  }
  const bool chooses_ranks =
      swept.hold() == proto::Sweep::LAYERS_PER_RANK || !sweep.ranks().empty();
  if (!sweep.devices().empty() && chooses_ranks) {
    throw UserError("`devices` chooses the ranks, and so does `ranks` or `hold`; leave one out");
  }
  if (sweep.best_split() && sweep.devices().empty()) {
    throw UserError("`best_split` shares out a number of `devices`; list those");
  }
  if (sweep.best_split() &&
      sweep.replicas_size() + sweep.microbatch_tokens_size() + sweep.slice_tokens_size() > 0) {
    throw UserError(
        "`best_split` chooses `replicas`, `microbatch_tokens` and `slice_tokens`; leave those out");
  }
  if (sweep.microbatch_tokens_size() > 0 && sweep.window_size() + sweep.slice_tokens_size() > 0) {
    throw UserError("`window` and `slice_tokens` choose `microbatch_tokens`; leave that out");
  }
}

void CheckKeys(const proto::Sweep& sweep) {
  const bool widens = sweep.width_size() > 0 || sweep.hold() == WordOf(proto::Sweep::PARAMETERS);
  const bool resizes = sweep.window_size() + sweep.slice_tokens_size() > 0 || sweep.best_split();
  std::map<std::string, bool> taken = {
      {"model.norm", sweep.norm_size() > 0},
      {"model.encoder_layers", sweep.depth_size() > 0},
      {"model.decoder_layers", sweep.depth_size() > 0},
      {"model.hidden", widens},
      {"model.ffn", widens},
      {"model.heads", widens},
      {"model.kv_heads", widens},
      {"train.microbatches", sweep.microbatches_size() > 0},
      {"train.microbatch_tokens", sweep.microbatch_tokens_size() > 0 || resizes},
      {"train.sequence_tokens", sweep.window_size() > 0},
      {"pipeline.data_parallel", sweep.replicas_size() > 0 || sweep.best_split()},
      {"pipeline.chunks", sweep.chunks_size() > 0},
      {"runtime.memory_gib", sweep.has_memory_gib()}};
  const std::map<std::string, std::string> lists = {{"optimizer.lr", "lr"},
                                                    {"train.seed", "seed"},
                                                    {"pipeline.schedule", "schedule"},
                                                    {"pipeline.plan", "schedule"}};
  for (const proto::Sweep::Key& varied : sweep.vary()) {
    const std::string& key = varied.key();
    if (key.empty() || key.find('=') != std::string::npos || varied.values().empty()) {
      throw UserError(
          R"(`vary` needs a key and its values, as in vary {{ key: "optimizer.kind" values: ["adamw", "muon"] }})");
    }
    if (lists.contains(key))
      throw UserError("`vary` cannot take {}; use the list `{}`", key, lists.at(key));
    if (std::exchange(taken[key], true))
      throw UserError("`vary` has {}, which the sweep already sets; leave one out", key);
  }
}

void CheckTraining(const SweepPoints& swept) {
  const proto::Sweep& sweep = swept.sweep;
  for (const auto& [field, given] : {std::pair("lr", sweep.lr_size() > 0),
                                     {"seed", sweep.seed_size() > 0},
                                     {"extra_rates", sweep.has_extra_rates()},
                                     {"tune_depth", sweep.has_tune_depth()},
                                     {"skipped_spans", sweep.has_skipped_spans()}}) {
    if (given && !sweep.train()) throw UserError("`{}` needs train: true", field);
  }
  if (std::set(sweep.lr().begin(), sweep.lr().end()).size() !=
          static_cast<size_t>(sweep.lr_size()) ||
      std::set(sweep.seed().begin(), sweep.seed().end()).size() !=
          static_cast<size_t>(sweep.seed_size())) {
    throw UserError("`lr` or `seed` lists a value twice; list each once");
  }
  if (sweep.has_tune_depth() && swept.hold() == proto::Sweep::PARAMETERS) {
    throw UserError(
        "hold: \"parameters\" changes the width, and so the best rate; leave out `tune_depth`");
  }
  if (!swept.simulates() && (sweep.best_split() || swept.hold() == proto::Sweep::MEMORY)) {
    throw UserError(
        "a sweep that trains needs a `cluster` file for `best_split` or hold: \"memory\"; write "
        "one "
        "with `deeppipe profile`");
  }
}

}  // namespace

void CheckSweep(const SweepPoints& swept) {
  CheckHold(swept);
  CheckKeys(swept.sweep);
  CheckTraining(swept);
}

}  // namespace deeppipe
