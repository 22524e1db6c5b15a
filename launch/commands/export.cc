// `deeppipe export`
#include "store/export.h"

#include "engine/loading.h"
#include "engine/messages.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/error.h"
#include "runtime/io/ticker.h"
#include "store/stored_run.h"

DEFINE_string(format, "torchscale", "");
DEFINE_string(dtype, "fp32", "");
DEFINE_int32(shard_mib, 2048, "");
DEFINE_bool(own_class, false, "");
DEFINE_string(tokenizer, "", "");

namespace deeppipe {
namespace {

FloatFormat ChosenPrecision() {
  if (FLAGS_dtype == "fp32") return FloatFormat::kF32;
  if (FLAGS_dtype == "bf16") return FloatFormat::kBf16;
  if (FLAGS_dtype == "fp16") return FloatFormat::kF16;
  throw UserError("--dtype cannot be \"{}\"; write fp32, bf16 or fp16", FLAGS_dtype);
}

std::optional<transformers::FolderOptions> ChosenFormat() {
  if (FLAGS_shard_mib < 1) throw UserError("--shard_mib must be at least 1");
  const transformers::FolderOptions options = {ChosenPrecision(), int64_t{FLAGS_shard_mib} << 20,
                                               FLAGS_own_class, FLAGS_tokenizer};
  if (FLAGS_format == "transformers") return options;
  if (FLAGS_format != "torchscale") {
    throw UserError("--format cannot be \"{}\"; write torchscale or transformers", FLAGS_format);
  }
  if (options == transformers::FolderOptions()) return std::nullopt;
  throw UserError("--dtype, --shard_mib, --own_class and --tokenizer need --format=transformers");
}

int Export(const Invocation& invocation) {
  World& world = invocation.world;
  const std::optional<transformers::FolderOptions> format = ChosenFormat();
  const OutputFolder out(FLAGS_out);
  const Ticker ticker("exporting");
  int64_t step = 0;
  UseStoredRun(world, ChosenModel(), [&](StoredRun& stored) {
    ReadTogether(world, [&] { ExportModel(stored, out, format); });
    step = stored.manifest().progress().step();
  });
  Say(world, "exported step {} to {}", step, FLAGS_out);
  return 0;
}

const CommandRegistration kExport({
    .name = "export",
    .summary = "Write a run's weights as safetensors, for torchscale or for transformers.",
    .example = "deeppipe export --model=run --out=exported",
    .flags =
        {{"model", "RUN", "A run's folder, or one of its checkpoints.", true},
         {"out", "DIR", "Receives the weights, their config and the vocabulary.", true},
         {"format", "NAME", "torchscale (the default), which `import` reads, or transformers."},
         {"dtype", "TYPE", "For transformers: fp32 (the default), bf16 or fp16."},
         {"shard_mib", "N", "For transformers: the largest file of weights (default 2048)."},
         {"own_class", "", "For transformers: our own class, even where a stock one would do."},
         {"tokenizer", "DIR", "For transformers: the tokeniser that made the model's token files."},
         kCheckpointFlag,
         kAverageFlag},
    .run = Export,
});

}  // namespace
}  // namespace deeppipe
