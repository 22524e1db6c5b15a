#include "parallel/comm/link_check.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <numeric>

namespace deeppipe {
namespace {

constexpr int64_t kSmallBytes = 8;

// One end of a link. The end that leads sends a message, and the other returns it.
class LinkEnd {
 public:
  LinkEnd(Backend& backend, Transport& transport, int peer, bool leads, LinkProbe probe)
      : backend_(backend),
        transport_(transport),
        peer_(peer),
        leads_(leads),
        probe_(probe),
        sent_(backend.Allocate(probe.bytes, "a test message")),
        received_(backend.Allocate(probe.bytes, "a test message")) {}

  // Only the leading end's result means anything.
  CheckedLink Check() {
    std::vector<uint32_t> pattern(probe_.bytes / sizeof(uint32_t));
    std::vector<uint32_t> returned(pattern.size());
    std::iota(pattern.begin(), pattern.end(), 1);
    backend_.Upload(sent_.data(), pattern.data(), probe_.bytes);
    const double small = OneWaySeconds(kSmallBytes);
    const double large = OneWaySeconds(probe_.bytes);
    backend_.Download(returned.data(), received_.data(), probe_.bytes);
    backend_.Synchronize();
    return {.link = {.latency_seconds = small,
                     .seconds_per_byte = (large > small ? large - small : large) /
                                         static_cast<double>(probe_.bytes)},
            .intact = returned == pattern};
  }

 private:
  double OneWaySeconds(int64_t bytes) {
    double best = std::numeric_limits<double>::infinity();
    for (int trip = 0; trip < probe_.round_trips; ++trip) {
      const auto start = std::chrono::steady_clock::now();
      Move(leads_, (leads_ ? sent_ : received_).span().first(bytes));
      Move(!leads_, received_.span().first(bytes));
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      best = std::min(best, taken.count() / 2);
    }
    return best;
  }

  void Move(bool send, std::span<std::byte> data) {
    transport_.Start({.send = send,
                      .peer = peer_,
                      .data = data,
                      .description = "a test message",
                      .closing = probe_.closing});
    transport_.Finish();
  }

  Backend& backend_;
  Transport& transport_;
  int peer_;
  bool leads_;
  LinkProbe probe_;
  Buffer sent_;
  Buffer received_;
};

}  // namespace

std::vector<CheckedLink> CheckLinks(World& world, Backend& backend, Transport& transport,
                                    LinkProbe probe) {
  constexpr size_t kFigures = 3;
  const int count = world.size() > 2 ? world.size() : world.size() - 1;
  std::vector<double> figures(kFigures * count);
  transport.Reserve(1);
  // One order on all ranks, in which the links of a round share no rank and run at once.
  for (const int round : {0, 1}) {
    for (int from = round; from < count; from += 2) {
      const int to = (from + 1) % world.size();
      if (world.rank() == to) LinkEnd(backend, transport, from, false, probe).Check();
      if (world.rank() != from) continue;
      const CheckedLink checked = LinkEnd(backend, transport, to, true, probe).Check();
      figures[kFigures * from] = checked.link.latency_seconds;
      figures[kFigures * from + 1] = checked.link.seconds_per_byte;
      figures[kFigures * from + 2] = checked.intact ? 1 : 0;
    }
  }
  world.Merge(figures, "the links to be measured");
  std::vector<CheckedLink> links;
  for (int from = 0; from < count; ++from) {
    const double* own = &figures[kFigures * from];
    links.push_back({from, (from + 1) % world.size(), {own[0], own[1]}, own[2] != 0});
  }
  return links;
}

}  // namespace deeppipe
