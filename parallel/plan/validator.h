// Proves that an order or a plan does all of its work and cannot deadlock. Each function returns a
// description of the first fault that it finds, or nothing if there is none.
#pragma once

#include <optional>
#include <string>

#include "parallel/plan/pipeline.h"
#include "proto/plan.pb.h"

namespace deeppipe {

using Fault = std::optional<std::string>;

// Each of a chain's `units` belongs to exactly one stage, and each of `ranks` has a stage.
Fault FindLayoutFault(const Layout& layout, int units, int ranks);

// Every task runs once, on its stage's rank; each stage takes its B and its W in their one order,
// which keeps the sums of gradients the same; a run's micro-batches find what they need of each
// other; and no tasks wait in a cycle.
Fault FindOrderFault(const Pipeline& pipeline, const Order& order);

// Every owner of a parameter gets all of its finished gradients, and every copy gets its new
// values. The plan's messages must already be known to match.
Fault FindParameterFault(const proto::Plan& plan);

// As all above. Also, every message reaches the task that needs it, no slot is too small or is
// overwritten while in use, and the ranks cannot deadlock over unbuffered, serialised transfers.
Fault FindPlanFault(const proto::Plan& plan, int units);

}  // namespace deeppipe
