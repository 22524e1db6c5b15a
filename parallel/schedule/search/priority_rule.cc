#include "parallel/schedule/search/priority_rule.h"

#include <algorithm>
#include <cmath>

namespace deeppipe {
namespace {

constexpr int kTicksPerStage = 3;  // F, B and W.
constexpr DispatchRules kStrict = {.forward_lead = 0, .lead = 0};

int Chunks(const TaskGraph& graph) { return graph.stages() / graph.ranks(); }
// The ticks from one micro-batch to the next.
int Period(const TaskGraph& graph) { return kTicksPerStage * Chunks(graph); }

bool IsLooped(const TaskGraph& graph) {
  return Chunks(graph) > 1 && graph.pass(graph.ranks()).rank == 0;
}

// What a rank may hold beside the micro-batches that only wait for the end of their run.
int MovingCap(const TaskGraph& graph, int rank) {
  return graph.caps(rank).activations - Chunks(graph) * (graph.run_length() - 1);
}

// The hop at which some rank's memory is full. A stage holds a micro-batch from F until B.
double FullHop(const TaskGraph& graph) {
  std::vector<double> hops_held(graph.ranks());
  for (int stage = 0; stage < graph.stages(); ++stage) {
    hops_held[graph.pass(stage).rank] += 2 * (graph.stages() - stage) - 1;
  }
  double hop = 2 * kTicksPerStage;
  for (int rank = 0; rank < graph.ranks(); ++rank) {
    hop = std::min(hop, 1.0 * MovingCap(graph, rank) * Period(graph) / hops_held[rank]);
  }
  return std::max(hop, 1.0);
}

// Interleaving: a group comes round the ring of ranks just as its last member sets out.
PriorityRule Ring(const TaskGraph& graph, int groups, const DispatchRules& rules) {
  groups = std::clamp(groups, 1, graph.microbatches());
  const int size = (graph.microbatches() + groups - 1) / groups;
  const double hop = 1.0 * kTicksPerStage * size / graph.ranks();
  return {.down = hop, .up = hop, .groups = groups, .dispatch = rules};
}

DispatchRules RandomRules(const TaskGraph& graph, SearchRandom& random) {
  DispatchRules rules;
  const int strictness = random.Below(4);
  if (strictness >= 1) rules.forward_lead = random.Real(0, Period(graph) * graph.ranks());
  if (strictness >= 2) rules.forward_lead = 0;
  if (strictness == 3) rules.lead = 0;
  rules.patience = std::max(0.0, random.Real(-1, 1));
  rules.least_gap = std::max(0.0, random.Real(-1, 1));
  return rules;
}

double RandomBias(const TaskGraph& graph, const DispatchRules& rules, SearchRandom& random) {
  if (rules.lead == 0 || random.Below(2) == 0) return 0;
  return random.Real(-1, 1) * Period(graph) * graph.ranks();
}

std::vector<double> Departures(const TaskGraph& graph, const PriorityRule& priority) {
  std::vector<double> ticks;
  for (int left = priority.groups > 0 ? priority.groups : graph.microbatches(); left > 0; --left) {
    const int first = static_cast<int>(ticks.size());
    const int size = (graph.microbatches() - first + left - 1) / left;
    for (int i = 0; i < size; ++i)
      ticks.push_back(1.0 * first * Period(graph) + i * priority.spacing);
  }
  return ticks;
}

}  // namespace

std::vector<double> Keys(const TaskGraph& graph, const PriorityRule& priority) {
  const std::vector<double> departures = Departures(graph, priority);
  // No B can start before the last of its run has set out.
  double backward_shift = 0;
  for (int first = 0; first < graph.microbatches(); first += graph.run_length()) {
    backward_shift = std::max(backward_shift, departures[graph.Mirror(first)] - departures[first]);
  }
  backward_shift += priority.backward_bias;
  const int period = Period(graph);
  std::vector<bool> taken(static_cast<size_t>(graph.ranks()) * period);
  std::vector<double> keys(graph.cells());
  double tick = 0;
  for (int pass = 0; pass < 2 * graph.stages(); ++pass) {
    const int rank = graph.pass(pass).rank;
    if (pass > 0) {
      const int from = graph.pass(pass - 1).rank;
      const int leg = 1 + std::clamp(pass - graph.stages(), -1, 1);
      tick += from == rank ? 1 + priority.turns[leg] : (rank > from ? priority.down : priority.up);
    }
    if (priority.groups == 0) {
      const auto phase = [&] { return rank * period + static_cast<int>(tick) % period; };
      while (taken[phase()]) ++tick;
      taken[phase()] = true;
    }
    const double offset = std::floor(tick) + (pass >= graph.stages() ? backward_shift : 0);
    for (int microbatch = 0; microbatch < graph.microbatches(); ++microbatch) {
      keys[graph.Cell(pass, microbatch)] = departures[microbatch] + offset;
    }
  }
  return keys;
}

std::vector<PriorityRule> StandardPriorityRules(const TaskGraph& graph) {
  const double hop = FullHop(graph);
  const double easy = std::max(1.0, 0.85 * hop);
  std::vector<PriorityRule> priorities = {{.down = easy, .up = easy}};
  if (IsLooped(graph)) {
    // The first rank holds a group in each chunk but the last, and one micro-batch for each rank.
    const int size = std::max(1, (MovingCap(graph, 0) - graph.ranks()) / (Chunks(graph) - 1));
    const int groups = (graph.microbatches() + size - 1) / size;
    priorities.push_back(Ring(graph, groups, kStrict));
    priorities.push_back(Ring(graph, groups, {.forward_lead = 0}));
    // A strict order would wait for the slowest micro-batch of each run.
    if (graph.run_length() > 1) std::swap(priorities[1], priorities[2]);
    priorities.push_back(Ring(graph, groups - 1, {}));
    priorities.push_back(Ring(graph, groups + 1, kStrict));
  }
  // Whole ticks give the building blocks of arXiv:2405.15362: (1, 1) is V-Min and (2, 1) V-Half.
  for (int both = static_cast<int>(2 * hop), tries = 0; both >= 2 && tries < 2; --both, ++tries) {
    const int up = both / 2;
    for (const DispatchRules& rules : {DispatchRules{.forward_lead = 0}, kStrict}) {
      priorities.push_back({.down = 1.0 * (both - up), .up = 1.0 * up, .dispatch = rules});
      priorities.push_back(
          {.down = 1.0 * (both - 1), .up = 1, .turns = {0, 2, 0}, .dispatch = rules});
    }
  }
  return priorities;
}

PriorityRule RandomPriorityRule(const TaskGraph& graph, SearchRandom& random) {
  const double hop = FullHop(graph);
  PriorityRule priority;
  priority.down = priority.up = random.Real(1, 1.2 * hop);
  const int family = random.Below(3);
  if (family == 0) {
    priority.down = std::floor(random.Real(1, 1 + 1.4 * hop));
    priority.up = std::floor(random.Real(1, 1 + 1.4 * hop));
  } else if (family == 1 && IsLooped(graph)) {
    const double size = priority.down * graph.ranks() / kTicksPerStage;
    priority = Ring(graph, static_cast<int>(std::lround(graph.microbatches() / size)), {});
  } else if (family == 1) {
    priority.groups = std::max(1, graph.microbatches() / (2 + random.Below(2 * graph.ranks())));
    priority.spacing = random.Real(2, Period(graph));
  }
  for (int& turn : priority.turns) turn = std::max(0, random.Below(8) - 4);
  priority.dispatch = RandomRules(graph, random);
  priority.backward_bias = RandomBias(graph, priority.dispatch, random);
  return priority;
}

PriorityRule Mutate(const TaskGraph& graph, PriorityRule priority, SearchRandom& random) {
  const double scale = random.Real(0.85, 1.15);
  switch (random.Below(6)) {
    case 0:
      priority.down *= scale;
      priority.up *= scale;
      break;
    case 1:
      (random.Below(2) == 0 ? priority.down : priority.up) *= scale * scale;
      break;
    case 2:
      priority.turns[random.Below(3)] = random.Below(Period(graph));
      break;
    case 3:
      priority.backward_bias += random.Real(-1, 1) * Period(graph);
      break;
    case 4:
      priority.dispatch.patience = random.Real(0, 1);
      priority.dispatch.least_gap = random.Real(0, 1);
      break;
    default:
      priority.dispatch = RandomRules(graph, random);
      priority.backward_bias = RandomBias(graph, priority.dispatch, random);
  }
  return priority;
}

}  // namespace deeppipe
