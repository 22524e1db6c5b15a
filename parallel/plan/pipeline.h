// The planner's basic types. A pipeline is a chain that has been cut into stages and placed on
// ranks. An order gives each rank its passes in sequence.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "parallel/plan/chain.h"
#include "proto/plan.pb.h"

namespace deeppipe {

// Planning takes time and memory in proportion to stages times micro-batches.
inline constexpr int64_t kMaxStageMicrobatches = int64_t{1} << 21;

// Throws UserError past the limit above. `keys` names what the user can lower.
void CheckPlanSize(int64_t stages, int64_t microbatches, const std::string& keys);

// One F, B, W or BW.
struct Task {
  proto::Action::Kind kind = proto::Action::F;
  int stage = 0;
  int microbatch = 0;

  bool is_forward() const { return kind == proto::Action::F; }
  bool has_input_gradient() const { return kind == proto::Action::B || kind == proto::Action::BW; }
  bool has_weight_gradient() const { return kind == proto::Action::W || kind == proto::Action::BW; }
  bool operator==(const Task&) const = default;
};

// A schedule: for each rank, its tasks in order.
using Order = std::vector<std::vector<Task>>;

struct Span {
  double start = 0;
  double end = 0;

  double seconds() const { return end - start; }
};

struct Layout {
  std::vector<int> units;  // By stage.
  std::vector<int> stage_ranks;
  bool recompute = false;
};

// Sums over a stage's units. Times are in seconds, for one micro-batch.
struct StageCost {
  int rank = 0;
  int units = 1;
  int layers = 0;
  int tail_units = 0;
  int tied_uses = 0;
  double forward = 0;
  double input_gradient = 0;
  double weight_gradient = 0;
  double backward = 0;  // Unsplit.
  double forward_growth = 0;
  double backward_growth = 0;  // Of B, or of BW under recomputation.
  // To the next stage, and back from it. Both are 0 within a rank.
  double link_forward = 0;
  double link_back = 0;
  int64_t activation_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t boundary_bytes = 0;
  int64_t gradient_only_bytes = 0;
  int64_t held_bytes = 0;
  double optimizer = 0;  // Once a step.
  // The exchange of its gradients between replicas: beside passes, and after the last of them.
  double exchange = 0;
  double closing_exchange = 0;
  int64_t state_bytes = 0;
  int64_t overhead_bytes = 0;
  int64_t graph_bytes = 0;
  int64_t run_bytes = 0;
  int64_t parameter_bytes = 0;
  int64_t shard_bytes = 0;  // Of the replica that has the most of those.
  int64_t tied_bytes = 0;

  // Messages wait behind an exchange, which does little harm if it is no longer than the passes.
  bool HasBriefExchange() const { return exchange <= forward + backward; }
  double Link(bool is_forward) const { return is_forward ? link_forward : link_back; }
  double Growth(proto::Action::Kind kind) const {
    if (kind == proto::Action::W) return 0;
    return kind == proto::Action::F ? forward_growth : backward_growth;
  }
  // The mean over a run.
  double Seconds(proto::Action::Kind kind) const {
    if (kind == proto::Action::F) return forward;
    if (kind == proto::Action::B) return input_gradient;
    return kind == proto::Action::W ? weight_gradient : backward;
  }
};

struct Pipeline {
  int ranks = 1;
  int microbatches = 1;
  bool recompute = false;
  bool forward_only = false;
  int replicas = 1;
  std::vector<StageCost> stages;
  int run_length = 1;
  double weight_share = 1;
  int replicas_together = 1;

  int stage_count() const { return static_cast<int>(stages.size()); }
  // Backward passes take each run from its end. This gives the micro-batch whose turn it is, and
  // also a micro-batch's turn.
  int Mirror(int index) const { return index + run_length - 1 - 2 * (index % run_length); }
  // A task's place among its stage's tasks of that kind.
  int TurnOf(const Task& task) const {
    return task.is_forward() ? task.microbatch : Mirror(task.microbatch);
  }
  // Whether the stage's gradients are whole after this task.
  bool EndsStage(const Task& task) const {
    return task.has_weight_gradient() && TurnOf(task) + 1 == microbatches;
  }
  // How far a micro-batch lies from the middle of its run.
  double PlaceInRun(int microbatch) const {
    return microbatch % run_length - (run_length - 1) / 2.0;
  }
  double Seconds(const Task& task) const {
    const StageCost& stage = stages[task.stage];
    return stage.Seconds(task.kind) + stage.Growth(task.kind) * PlaceInRun(task.microbatch);
  }
  // Tables with an entry for each stage and micro-batch.
  int cells() const { return stage_count() * microbatches; }
  int Cell(int stage, int microbatch) const { return stage * microbatches + microbatch; }
};

// The most of a stage's gradients that one replica sends another, in a ring across the groups or
// within one.
int64_t RingBytes(const StageCost& stage, int replicas, bool across);

// Each stage's rank. Looped is 0..p-1, 0..p-1; a V is 0..p-1, p-1..0, and so on.
enum class Placement { kLooped, kV };
std::vector<int> Place(Placement placement, int ranks, int chunks);

Pipeline MakePipeline(const Chain& chain, const Machines& machines, const Layout& layout,
                      int microbatches);
// With the plan's stages and sizes, and no times.
Pipeline ShapeOf(const proto::Plan& plan);
Layout LayoutOf(const proto::Plan& plan);
// Each stage's layers, and the tail's units in each stage that has some.
std::vector<int> LayersOf(const proto::Plan& plan);
std::vector<int> HeadSlicesOf(const proto::Plan& plan);
Order OrderOf(const proto::Plan& plan);

inline bool IsTransfer(const proto::Action& action) {
  return action.kind() == proto::Action::SEND || action.kind() == proto::Action::RECV;
}
// Whether the action moves parameters or their gradients, which no slot holds.
inline bool MovesParameters(const proto::Action& action) {
  return IsTransfer(action) && action.payload() != proto::Action::ACTIVATION &&
         action.payload() != proto::Action::GRADIENT;
}
inline bool IsBetweenReplicas(const proto::Action& action) { return action.replica_offset() != 0; }

// A step has three lists of actions on each rank. The tied parameter's gradients are summed after
// the first, and the optimizer runs after the second.
enum class Phase : uint8_t { kPipeline, kAfterTiedSum, kAfterUpdate };
inline constexpr Phase kPhases[] = {Phase::kPipeline, Phase::kAfterTiedSum, Phase::kAfterUpdate};
using Actions = google::protobuf::RepeatedPtrField<proto::Action>;
inline const Actions& ActionsOf(const proto::RankPlan& rank, Phase phase) {
  if (phase == Phase::kPipeline) return rank.actions();
  return phase == Phase::kAfterTiedSum ? rank.after_tied_sum() : rank.after_update();
}

// What one rank has to do with the tied parameter.
struct TiedShare {
  int uses = 0;
  int other_uses = 0;  // On other ranks.
  int64_t owned_bytes = 0;
  int64_t whole_bytes = 0;
};
std::vector<TiedShare> TiedShares(const Pipeline& pipeline);

inline Task TaskOf(const proto::Action& action) {
  return {action.kind(), action.stage(), action.microbatch()};
}
// The stage whose `boundary_bytes` gives the size of an activation or gradient message.
inline int BoundaryOf(const proto::Action& transfer) {
  return transfer.stage() - (transfer.payload() == proto::Action::GRADIENT ? 1 : 0);
}

// Of a message across the stage's boundary with the next.
inline int64_t MessageBytes(const proto::Stage& stage, bool is_forward) {
  return stage.boundary_bytes() -
         (is_forward ? stage.gradient_only_bytes() + stage.held_bytes() : 0);
}

// How timelines name a micro-batch: "5", or "1.2" for slice 2 of window 1.
std::string LabelOf(int microbatch, int run_length);
// "B of stage 3, micro-batch 5"
std::string Describe(const Task& task);
// "the activations of stage 3, micro-batch 5"
std::string DescribePayload(const proto::Action& transfer);
// "rank 2's SEND of the activations of stage 3, micro-batch 5"
std::string DescribeAction(int rank, const proto::Action& action);

}  // namespace deeppipe
