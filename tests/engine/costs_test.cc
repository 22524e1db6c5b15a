// From a cluster to costs, and from hosts to places.
#include "engine/planning/costs.h"

#include <gtest/gtest.h>

#include "engine/place.h"
#include "engine/planning/estimate.h"
#include "model/config.h"

namespace deeppipe {
namespace {

TEST(Placement, FillsOneHostAfterAnotherHoweverRanksWereDealt) {
  const std::vector<std::string> hosts = {"b", "a", "b", "a", "b", "a"};
  EXPECT_EQ(PlaceAmong(hosts, 0, 1).world_ranks, (std::vector{0, 2, 4, 1, 3, 5}));
  const RankPlace place = PlaceAmong(hosts, 3, 2);
  EXPECT_EQ(place.replica.index, 1);
  EXPECT_EQ(place.rank, 1);
  EXPECT_EQ(place.WorldRank(0, 1), 2);
}

TEST(Costs, AreTheSamplesOwnAtItsShapeAndScaleBeyondIt) {
  proto::Cluster cluster = TypicalCluster(false);
  for (const int hidden : {64, 512}) {
    proto::Sample& sample = *cluster.add_samples();
    sample.mutable_config()->mutable_model()->set_hidden(hidden);
    sample.mutable_costs()->mutable_head()->set_input_gradient(hidden);
  }
  ModelSpec spec = SpecOf(cluster.samples(1).config());
  EXPECT_DOUBLE_EQ(CostsOn(cluster, {spec}).head().backward(), 512);
  spec.capacity *= 4;
  EXPECT_NEAR(CostsOn(cluster, {spec}).head().backward(), 4 * 512, 20);
}

TEST(Costs, CountTheHeadsOperationsAndBytes) {
  const ModelSpec spec = {.hidden = 512, .vocabulary = 250'000, .precision = DType::kBf16};
  const HeadCounts counts = CountHead(spec, 4096, 2048);
  EXPECT_EQ(counts.flops, 3 * 2 * 4096.0 * 250'000 * 512);
  // Two blocks each pass over the table, and 31 slices each pass over the input.
  EXPECT_EQ(counts.bytes, 4096.0 * 250'000 * 18 + (2 * 250'000 + 31 * 4096.0) * 512 * 12);
}

TEST(Costs, AGpuTakesTheHeadInBlocksOfAtLeast2048Rows) {
  ModelSpec spec = SpecOf({});
  spec.vocabulary = 250'000;
  for (const auto& [capacity, rows] : {std::pair(300, 300),
                                       {2048, 2048},
                                       {4000, 4000},
                                       {4096, 2048},
                                       {5000, 2560},
                                       {65536, 2048}}) {
    spec.capacity = capacity;
    EXPECT_EQ(NeedsOf(spec, /*on_gpu=*/true, 1).logit_rows, rows);
  }
}

}  // namespace
}  // namespace deeppipe
