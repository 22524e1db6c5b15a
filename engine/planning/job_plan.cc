#include "engine/planning/job_plan.h"

#include "engine/planning/costs.h"
#include "parallel/planner.h"
#include "parallel/schedule/constraints.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

int MicrobatchesOfAReplica(const proto::Config& config) {
  return static_cast<int>(
      CeilDiv(config.train().microbatches(), config.pipeline().data_parallel()));
}

}  // namespace

int Job::microbatches() const { return MicrobatchesOfAReplica(config); }

void CheckLayout(const proto::Config& config, int world_size) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    throw UserError("a job may have from 1 to {} ranks, not {}", kMaxWorldSize, world_size);
  }
  const int replicas = config.pipeline().data_parallel();
  if (world_size % replicas != 0) {
    throw UserError(
        "pipeline.data_parallel={} does not divide the {} rank(s) of this job; change it, or use a "
        "multiple of it as the number of ranks",
        replicas, world_size);
  }
  if (!config.pipeline().plan().empty()) return;
  ReadConstraints(config.pipeline(), ModelSpec::From(config).units(), world_size / replicas,
                  MicrobatchesOfAReplica(config));
}

JobPlan DescribeJob(const Job& job, const proto::Cluster& cluster) {
  const Resources& resources = job.resources;
  const int replicas = job.config.pipeline().data_parallel();
  JobPlan described = {.chain = ModelChain(job.spec, CostsOn(cluster, job.spec, resources.threads),
                                           {.training = job.purpose == Purpose::kTraining,
                                            .on_gpu = resources.on_gpu,
                                            .replicas = replicas,
                                            .microbatches = job.config.train().microbatches(),
                                            .logit_rows = resources.logit_rows,
                                            .workspace_bytes = resources.workspace_bytes}),
                       .machines = {.ranks = resources.world_size / replicas,
                                    .memory_bytes = resources.memory_bytes,
                                    .hosts = resources.hosts,
                                    .replicas = replicas}};
  SetLinks(cluster, resources.on_one_host, described.machines);
  return described;
}

JobPlan PlanJob(const Job& job, const proto::Cluster& cluster) {
  JobPlan planned = DescribeJob(job, cluster);
  planned.plan = (job.purpose == Purpose::kTraining ? PlanTraining : PlanInference)(
      planned.chain, planned.machines, job.config.pipeline(), job.microbatches());
  return planned;
}

}  // namespace deeppipe
