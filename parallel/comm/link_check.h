// Measures the links that a pipeline uses, through the transport that training uses.
#pragma once

#include <cstdint>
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

// The message that gives a link's rate.
struct LinkProbe {
  int64_t bytes = 4 << 20;
  int round_trips = 8;   // The fastest counts.
  bool closing = false;  // As for a Transfer.
};

// A collective, with the same result on every rank: each rank's link to the next, round the ring.
std::vector<CheckedLink> CheckLinks(World& world, Backend& backend, Transport& transport,
                                    LinkProbe probe = {});

}  // namespace deeppipe
