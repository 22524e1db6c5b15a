#include "parallel/comm/gpu_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>
#include <sstream>

#include "runtime/error.h"

namespace deeppipe {
namespace {

using BusIds = std::vector<std::string>;

std::vector<BusIds> GatherBusIds(World& world, const BusIds& own) {
  std::string words;
  for (const std::string& bus_id : own) words += bus_id + ' ';
  std::vector<BusIds> seen;
  for (const std::string& gathered : world.AllGather(words, "the list of GPUs")) {
    std::istringstream stream(gathered);
    seen.emplace_back(std::istream_iterator<std::string>(stream),
                      std::istream_iterator<std::string>());
  }
  return seen;
}

}  // namespace

int ChooseGpu(World& world, const CudaDevices& devices, bool share_gpu) {
  world.Together(
      [&] {
        if (!devices.bus_ids.empty()) return;
        throw UserError("no GPU: {}; set runtime.device=cpu to run without one", devices.why_none);
      },
      "the search for GPUs");
  const std::vector<BusIds> seen = GatherBusIds(world, devices.bus_ids);

  // Every rank makes every choice. Those that see the fewest GPUs choose first.
  std::vector<int> order(world.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int rank) { return seen[rank].size(); });
  std::map<std::string, std::map<std::string, std::vector<int>>> users;  // By host and bus id.
  int ordinal = 0;
  for (const int rank : order) {
    auto& host = users[world.host(rank)];
    const auto choice = std::ranges::min_element(
        seen[rank], {}, [&](const std::string& bus_id) { return host[bus_id].size(); });
    if (!host[*choice].empty() && !share_gpu) {
      throw SharedError(
          fmt::format("{} and {} would share the GPU at {}; start at most one rank per GPU, or set "
                      "runtime.share_gpu=true for a test",
                      world.Name(host[*choice].front()), world.Name(rank), *choice),
          /*bad_input=*/true);
    }
    host[*choice].push_back(rank);
    if (rank == world.rank()) ordinal = static_cast<int>(choice - seen[rank].begin());
  }
  return ordinal;
}

}  // namespace deeppipe
