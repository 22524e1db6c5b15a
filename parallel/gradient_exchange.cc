#include "parallel/gradient_exchange.h"

#include <algorithm>

#include "runtime/arena.h"

namespace deeppipe {

GradientExchange::GradientExchange(std::span<const Transfer> group, const Options& options)
    : options_(options),
      whole_(group.begin(), group.end()),
      replicas_(static_cast<int>(group.size()) / 2 + 1) {
  round_.reserve(group.size());
  for (const Transfer& transfer : group) {
    if (!transfer.send) own_ = transfer.data;
    const int64_t pieces = CeilDiv(std::ssize(transfer.data), options.piece_bytes);
    rounds_ = std::max(rounds_, static_cast<int>(pieces));
  }
  stride_ = RoundUp(std::ssize(Piece(own_, 0)), kAlignment);
}

std::span<std::byte> GradientExchange::Piece(std::span<std::byte> shard, int round) const {
  const int64_t first = std::min(round * options_.piece_bytes, std::ssize(shard));
  return shard.subspan(first, std::min(options_.piece_bytes, std::ssize(shard) - first));
}

void GradientExchange::Start(Transport& transport, int first_id, std::span<std::byte> inbox,
                             std::vector<int>& started) {
  int id = first_id;
  for (int round = 0; round < rounds_; ++round) {
    round_.clear();
    int sender = options_.place;
    for (Transfer transfer : whole_) {
      transfer.data = Piece(transfer.data, round);
      if (transfer.data.empty()) continue;
      if (!transfer.send) {
        sender = (sender + replicas_ - 1) % replicas_;
        const int place = sender - (sender > options_.place ? 1 : 0);
        transfer.data = inbox.subspan(place * stride_, transfer.data.size());
      }
      transfer.id = id++;
      round_.push_back(transfer);
    }
    transport.StartGroup(round_);
    const std::span<std::byte> own = Piece(own_, round);
    if (own.empty()) continue;
    transport.StartSum(id++, {.own = reinterpret_cast<float*>(own.data()),
                              .own_place = options_.place,
                              .replicas = replicas_,
                              .others = reinterpret_cast<const float*>(inbox.data()),
                              .stride = stride_ / kFloatBytes,
                              .count = std::ssize(own) / kFloatBytes});
  }
  for (int one = first_id; one < id; ++one) started.push_back(one);
}

}  // namespace deeppipe
