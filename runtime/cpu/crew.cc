#include "runtime/cpu/crew.h"

#include <limits>

namespace deeppipe::cpu {
namespace {

Share OnlyItem(Share share, int item) {
  share.first = item;
  share.last = item + 1;
  return share;
}

}  // namespace

// A thread waits only for items that other threads have taken, and so are running. One that never
// gets a core therefore delays nothing.
void Crew::Run(int items, ThreadPool::Task task) {
  std::atomic<int> next = 0;
  std::atomic<int> finished = 0;
  pool_.Run(pool_.threads(), std::numeric_limits<int64_t>::max(), [&](const Share& share) {
    for (int item = next++; item < items; item = next++) {
      task(OnlyItem(share, item));
      ++finished;
    }
    WaitUntil([&] {
      // Each thread starts with another neighbour, so that they do not all help the same one.
      for (size_t i = 1; i < offers_.size(); ++i) {
        Offer& offer = offers_[(share.thread + i) % offers_.size()];
        while (offer.RunNext(share)) {
        }
      }
      return finished == items;
    });
  });
}

void Crew::Divide(const Share& own, int pieces, ThreadPool::Task piece) {
  Offer& offer = offers_[own.thread];
  offer.piece = &piece;
  offer.pieces = pieces;
  offer.unfinished = pieces;
  offer.unclaimed = pieces;
  while (offer.RunNext(own)) {
  }
  WaitUntil([&] { return offer.unfinished == 0; });
}

bool Crew::Offer::RunNext(const Share& worker) {
  for (int left = unclaimed; left > 0;) {
    if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
    (*piece)(OnlyItem(worker, pieces - left));
    --unfinished;
    return true;
  }
  return false;
}

}  // namespace deeppipe::cpu
