// Measures the links that a pipeline uses, through the transport that training uses.
#pragma once

#include <vector>

#include "parallel/comm/transport.h"
#include "parallel/plan/chain.h"

namespace deeppipe {

struct CheckedLink {
  int from = 0;
  int to = 0;
  Link link;
  bool intact = false;  // Whether a message came back as it was sent.
};

// A collective, with the same result on every rank: each rank's link to the next, round the ring.
std::vector<CheckedLink> CheckLinks(World& world, Backend& backend, Transport& transport);

}  // namespace deeppipe
