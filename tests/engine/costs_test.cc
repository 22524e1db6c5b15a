// From a cluster to costs, and from hosts to places.
#include "engine/planning/costs.h"

#include <gtest/gtest.h>

#include "engine/place.h"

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
  ModelSpec spec = ModelSpec::From(cluster.samples(1).config());
  EXPECT_DOUBLE_EQ(CostsOn(cluster, spec, 1).head().backward(), 512);
  spec.capacity *= 4;
  EXPECT_NEAR(CostsOn(cluster, spec, 1).head().backward(), 4 * 512, 20);
}

}  // namespace
}  // namespace deeppipe
