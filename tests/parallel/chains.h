// Seeded chains, machines and pipeline keys for the tests of this folder.
#pragma once

#include <string>

#include "parallel/plan/chain.h"
#include "parallel/schedule/search/priority_rule.h"
#include "proto/config.pb.h"
#include "runtime/io/text_proto.h"

namespace deeppipe {

// Uneven in every cost and size. The first and a middle unit use the tied parameter, which the
// last `tail` units own.
inline Chain RandomChain(int units, SearchRandom& random, int tail = 1) {
  Chain chain = {.slot_overhead_bytes = 16, .rank_overhead_bytes = 100};
  for (int i = 0; i < units; ++i) {
    const double weight = i + 1 == units ? random.Real(1, 6) : random.Real(0.5, 2);
    chain.units.push_back({.forward_seconds = weight,
                           .input_gradient_seconds = weight * random.Real(0.8, 1.4),
                           .weight_gradient_seconds = weight * random.Real(0, 1),
                           .split_seconds = random.Real(0, 0.1),
                           .optimizer_seconds = 0.1,
                           .state_bytes = 100 + random.Below(100),
                           .parameter_bytes = 64,
                           .activation_bytes = 400 + 8 * random.Below(50),
                           .gradient_bytes = 200 + 8 * random.Below(20),
                           .boundary_bytes = 8 * (1 + random.Below(3)),
                           .recompute_seconds = weight,
                           .recompute_activation_bytes = 32,
                           .tied_bytes = i + tail >= units ? 64 : 0,
                           .uses_tied = i == 0 || i == units / 2});
  }
  chain.tail_in_last_stage.assign(chain.units.end() - tail, chain.units.end());
  return chain;
}

// Later micro-batches of a run cost more.
inline Chain InRuns(Chain chain, int run_length) {
  chain.run_length = run_length;
  for (std::vector<Unit>* units : {&chain.units, &chain.tail_in_last_stage}) {
    for (Unit& unit : *units) {
      unit.forward_growth = unit.forward_seconds / run_length;
      unit.backward_growth = unit.input_gradient_seconds / run_length;
      unit.run_bytes = run_length > 1 ? 40 : 0;
    }
  }
  return chain;
}

inline Machines RandomMachines(int ranks, SearchRandom& random) {
  Machines machines = {.ranks = ranks,
                       .within_host = {random.Real(0, 0.1), 0.001},
                       .between_hosts = {random.Real(0.1, 1), 0.01}};
  for (int rank = 0; rank < ranks; ++rank) machines.hosts.push_back(rank / 3);
  return machines;
}

inline proto::PipelineConfig Keys(const std::string& text) {
  proto::PipelineConfig keys;
  MergeText(text, "the test's keys", keys);
  return keys;
}

}  // namespace deeppipe
