// `deeppipe prepare`: raw text in, a prepared corpus out.
#include "data/prepare/prepare.h"

#include <fmt/format.h>

#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/error.h"
#include "runtime/io/console.h"

DEFINE_string(train, "", "");
DEFINE_string(valid, "", "");
DEFINE_string(langs, "", "");
DEFINE_string(spm, "", "");
DEFINE_bool(both_directions, false, "");
DEFINE_bool(overwrite, false, "");
DEFINE_int32(vocab_size, deeppipe::PrepareOptions().vocab_size, "");
DEFINE_int32(max_pieces, deeppipe::PrepareOptions().max_pieces, "");
DEFINE_int32(sample_mib, deeppipe::PrepareOptions().sample_mib, "");

namespace deeppipe {
namespace {

int RunPrepare(const Invocation& /*invocation*/) {
  if (!FLAGS_spm.empty() && !gflags::GetCommandLineFlagInfoOrDie("vocab_size").is_default) {
    throw UserError("--spm fixes the vocabulary's size; leave out --vocab_size or --spm");
  }
  const PreparedCorpus corpus =
      PrepareCorpus({.sources = {.langs = FLAGS_langs,
                                 .train = FLAGS_train,
                                 .valid = FLAGS_valid,
                                 .both_directions = FLAGS_both_directions},
                     .out = FLAGS_out,
                     .spm = FLAGS_spm,
                     .overwrite = FLAGS_overwrite,
                     .vocab_size = FLAGS_vocab_size,
                     .max_pieces = FLAGS_max_pieces,
                     .sample_mib = FLAGS_sample_mib},
                    [](const std::string& line) { PrintToStderr("{}\n", line); });
  for (const PairReport& report : corpus.reports) fmt::print("{}", FormatReport(report));
  fmt::print("vocabulary: {} pieces\n", corpus.info.vocab_size());
  std::fflush(stdout);
  for (const PairReport& report : corpus.reports) PrintToStderr("{}", FormatWarnings(report));
  return 0;
}

const CommandRegistration kPrepare({
    .name = "prepare",
    .summary = "Clean and tokenise raw text into a corpus for training.",
    .example =
        "deeppipe prepare --train=text/train --valid=text/val --langs=de-en --out=data/de-en",
    .flags =
        {
            {"train", "PREFIX",
             "Reads PREFIX.de and PREFIX.en, or PREFIX.tsv, plain or .gz. {pair} stands for de-en "
             "or en-de.",
             true},
            {"valid", "PREFIX", "Held-out text, named in the same way."},
            {"langs", "PAIRS", "Source and target, as de-en or de-en,fr-en; or one language.",
             true},
            {"out", "DATA", "The folder to write.", true},
            {"overwrite", "",
             "Replace a different corpus in --out. Its runs can no longer resume."},
            {"vocab_size", "N", "Pieces to learn (default 8000)."},
            {"spm", "FILE", "Your own SentencePiece model, in place of learning one."},
            {"both_directions", "", "Also train each pair from its target to its source."},
            {"max_pieces", "N", "Drops a pair with a longer side (default 1024)."},
            {"sample_mib", "N", "Text to learn the vocabulary from, in MiB (default 32)."},
        },
    .run = RunPrepare,
});

}  // namespace
}  // namespace deeppipe
