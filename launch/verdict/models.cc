#include "launch/verdict/models.h"

#include <fmt/format.h>

#include <utility>

#include "launch/verdict/runs.h"
#include "launch/verdict/shape.h"

namespace deeppipe::verdict {
namespace {

struct Case {
  std::string name;
  Words keys;  // Over those of Smooth.
  Words full;  // Further keys, without --tiny and with it.
  Words tiny;
  Words layout;  // Further keys for the run in two stages.
  Words on_cpu;  // And for the run on the CPU.
  double fp32_limit = 1e-4;

  Job Run(const Jobs& jobs, std::string_view way, const Words& more) const {
    return Smooth(jobs, fmt::format("{}-{}", name, way),
                  Join(Join(keys, jobs.options().tiny ? tiny : full), more));
  }
  Job InBf16(const Jobs& jobs) const { return Run(jobs, "bf16", {"train.precision=bf16"}); }
};

Finding CompareWithCpu(Jobs& jobs, const Case& model) {
  if (!jobs.is_coordinator()) return {};
  const std::filesystem::path cpu =
      jobs.TrainAlone(model.Run(jobs, "cpu", Join({"runtime.device=cpu"}, model.on_cpu)));
  const Differences fp32 = Compare(jobs.TrainAlone(model.Run(jobs, "fp32", {})), cpu);
  const Differences bf16 = Compare(jobs.TrainAlone(model.InBf16(jobs)), cpu);
  const bool close = fp32.loss <= 1e-4 && fp32.worst_tensor <= model.fp32_limit &&
                     bf16.loss <= 1e-2 && bf16.gradient <= 5e-2 && bf16.worst_tensor <= 0.1;
  return {close ? Status::kPassed : Status::kFailed,
          fmt::format(
              "fp32: loss {:.0e} (limit 1e-4) and worst tensor's gradient {:.0e} ({:.0e}); bf16: "
              "loss {:.0e} (1e-2), gradient {:.0e} (5e-2) and worst tensor {:.0e} (1e-1)",
              fp32.loss, fp32.worst_tensor, model.fp32_limit, bf16.loss, bf16.gradient,
              bf16.worst_tensor),
          {{"fp32_loss_error", fp32.loss},
           {"fp32_gradient_error", fp32.worst_tensor},
           {"bf16_loss_error", bf16.loss},
           {"bf16_gradient_error", bf16.gradient},
           {"bf16_tensor_error", bf16.worst_tensor}}};
}

Finding Check(Jobs& jobs, const Case& model) {
  if (!jobs.is_coordinator()) return {};
  Finding finding = CompareWithCpu(jobs, model);
  const Words split = Join({"train.precision=bf16", "pipeline.schedule=zb_v"}, model.layout);
  RequireEqualBits(jobs.TrainAlone(model.Run(jobs, "stages", split)),
                   jobs.TrainAlone(model.InBf16(jobs)));
  finding.detail += "; equal bits in two stages";
  return finding;
}

}  // namespace

// ReLU's kink, and Adam with its usual epsilon, would magnify a last bit's difference.
Job Smooth(const Jobs& jobs, std::string name, const Words& more) {
  const Shape full = {.layers = 2, .tokens = 512};
  const Words keys = Join((jobs.options().tiny ? Shape{.layers = 1}.Tiny() : full).Keys(),
                          {"model.activation=gelu", "optimizer.eps=0.01", "train.precision=fp32"});
  return {std::move(name), Join(keys, more), true};
}

Words LlamaKeys() {
  return {"model.block=llama", "model.activation=relu", "model.norm=pre_ln",
          "model.encoder_layers=0", "model.decoder_layers=2"};
}

Finding AgainstCpu(Jobs& jobs) { return CompareWithCpu(jobs, {.name = "deepnet"}); }

Finding LlamaBlock(Jobs& jobs) {
  return Check(jobs,
               {.name = "llama",
                .keys = Join(LlamaKeys(), {"model.qk_norm=true", "train.sequence_tokens=11"})});
}

// All that Qwen and Llama 3 add to the block.
Finding PublicBlock(Jobs& jobs) {
  return Check(jobs, {.name = "public",
                      .keys = Join(LlamaKeys(),
                                   {"model.qkv_bias=true", "model.head_dim=24", "model.kv_heads=1",
                                    "model.rope_factor=8", "model.rope_original_window=64",
                                    "train.sequence_tokens=11"})});
}

// Its products are bf16 under any precision, so the gradients that follow an update are compared as
// bf16's are. At full size, cuBLASLt takes the wide matrices, and our kernel the keys' and values'.
Finding MuonUpdates(Jobs& jobs) {
  return Check(jobs, {.name = "muon",
                      .keys = Join(LlamaKeys(), {"optimizer.kind=muon", "model.kv_heads=1",
                                                 "train.sequence_tokens=11"}),
                      .full = {"model.hidden=320", "model.ffn=384"},
                      .tiny = {"model.decoder_layers=1"},
                      .fp32_limit = 1e-2});
}

// A Llama that names no length takes the kernels for long sequences, however short its own are.
Finding LongAttention(Jobs& jobs) {
  return Check(jobs, {.name = "long",
                      .keys = LlamaKeys(),
                      .full = {"model.heads=4", "train.sequence_tokens=500"},
                      .tiny = {"model.hidden=128", "train.steps=1", "train.microbatches=1"}});
}

Finding GroupedHeads(Jobs& jobs) {
  return Check(jobs, {.name = "grouped",
                      .keys = Join(LlamaKeys(), {"model.kv_heads=1"}),
                      .full = {"train.sequence_tokens=250"},
                      .tiny = {"model.hidden=128", "model.heads=2", "train.steps=1",
                               "train.microbatches=1"}});
}

// The CPU takes each window whole. At full size, a slice's keys are divided among blocks.
Finding Slices(Jobs& jobs) {
  const auto check = [&](const std::string& name, const Words& heads) {
    return Check(
        jobs,
        {.name = name,
         .keys = Join(LlamaKeys(), heads),
         .full = {"train.sequence_tokens=1000", "train.microbatch_tokens=250",
                  "train.microbatches=8"},
         .tiny = {"model.hidden=128", "model.heads=2", "train.steps=1", "train.sequence_tokens=12",
                  "train.microbatch_tokens=6", "train.microbatches=2"},
         .layout = {"pipeline.recompute=true"},
         .on_cpu = jobs.options().tiny
                       ? Words{"train.microbatch_tokens=12", "train.microbatches=1"}
                       : Words{"train.microbatch_tokens=1000", "train.microbatches=2"}});
  };
  Finding finding = check("slices", {});
  if (finding.status != Status::kPassed) return finding;
  finding = check("grouped-slices", {"model.kv_heads=1"});
  if (jobs.is_coordinator()) finding.detail += "; plain heads pass too";
  return finding;
}

// The second step has gates and queries that are no longer at their start. At a width of 8, a
// second norm or a gate would magnify bf16's rounding on any device.
Finding Schemes(Jobs& jobs) {
  Finding finding;
  for (const std::string norm : {"sandwich", "keel", "ihc", "attn_res", "mhc"}) {
    finding =
        Check(jobs, {.name = norm,
                     .keys = Join(LlamaKeys(), {"model.norm=" + norm, "train.sequence_tokens=5"}),
                     .tiny = {"model.hidden=128", "train.microbatches=1"},
                     .layout = {"pipeline.recompute=true"}});
    if (!jobs.is_coordinator()) continue;
    finding.detail = fmt::format("{}: {}", norm, finding.detail);
    if (finding.status != Status::kPassed) return finding;
  }
  if (jobs.is_coordinator()) finding.detail += "; the other schemes pass too";
  return finding;
}

// The second slice needs padding.
Finding SplitHead(Jobs& jobs) {
  return Check(
      jobs, {.name = "split-head",
             .keys = {"model.vocab_size=8201", "model.encoder_layers=1", "model.decoder_layers=1"},
             .tiny = {"train.microbatch_tokens=4", "train.steps=1"},
             .layout = {"pipeline.partition=2,0", "pipeline.head_slices=1,1"}});
}

}  // namespace deeppipe::verdict
