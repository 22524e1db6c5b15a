// `deeppipe prepare`: raw text in, a prepared corpus out.
#include "data/prepare/prepare.h"

#include <fmt/format.h>

#include "data/documents/prepare.h"
#include "launch/command.h"
#include "launch/flags.h"
#include "runtime/error.h"
#include "runtime/io/console.h"

DEFINE_string(train, "", "");
DEFINE_string(valid, "", "");
DEFINE_string(langs, "", "");
DEFINE_string(spm, "", "");
DEFINE_bool(both_directions, false, "");
DEFINE_bool(documents, false, "");
DEFINE_bool(tokens, false, "");
DEFINE_int32(eos, 0, "");
DEFINE_int32(token_bytes, 0, "");
DEFINE_bool(add_eos, false, "");
DEFINE_bool(overwrite, false, "");
DEFINE_int32(vocab_size, deeppipe::PrepareOptions().vocab_size, "");
DEFINE_int32(max_pieces, deeppipe::PrepareOptions().max_pieces, "");
DEFINE_int32(sample_mib, 0, "");

namespace deeppipe {
namespace {

void RefuseFlags(std::initializer_list<const char*> flags, std::string_view reason) {
  for (const char* flag : flags) {
    if (IsGiven(flag)) throw UserError("--{} {}; leave it out", flag, reason);
  }
}

void CheckFlags() {
  if (FLAGS_documents && FLAGS_tokens) {
    throw UserError("--documents reads text, and --tokens reads token files; give one of them");
  }
  if (!FLAGS_spm.empty() && IsGiven("vocab_size") && !FLAGS_tokens) {
    throw UserError("--spm fixes the vocabulary's size; leave out --vocab_size or --spm");
  }
  if (!FLAGS_spm.empty())
    RefuseFlags({"sample_mib"}, "is for learning a vocabulary, and --spm gives one");
  if (FLAGS_documents || FLAGS_tokens) {
    RefuseFlags({"langs", "both_directions", "max_pieces"},
                "is for sentences, and not for documents");
  } else if (FLAGS_langs.empty()) {
    throw UserError(
        "prepare needs --langs=PAIRS, --documents or --tokens; see `deeppipe prepare --help`");
  }
  if (!FLAGS_tokens)
    return RefuseFlags({"eos", "token_bytes", "add_eos"}, "goes only with --tokens");
  RefuseFlags({"spm", "sample_mib"}, "is for text, and not for --tokens");
  if (!IsGiven("vocab_size") || !IsGiven("eos")) {
    throw UserError("--tokens needs --vocab_size=N and --eos=ID, which a token file does not say");
  }
  if (IsGiven("token_bytes") && FLAGS_token_bytes != 2 && FLAGS_token_bytes != 4 &&
      FLAGS_token_bytes != 8) {
    throw UserError("--token_bytes cannot be {}; write 2, 4 or 8", FLAGS_token_bytes);
  }
}

int RunPrepare(const Invocation& /*invocation*/) {
  CheckFlags();
  const PrepareOptions options = {
      .sources = {.langs = FLAGS_langs,
                  .train = FLAGS_train,
                  .valid = FLAGS_valid,
                  .both_directions = FLAGS_both_directions},
      .out = FLAGS_out,
      .spm = FLAGS_spm,
      .overwrite = FLAGS_overwrite,
      .vocab_size = FLAGS_vocab_size,
      .max_pieces = FLAGS_max_pieces,
      .sample_mib = IsGiven("sample_mib") ? std::optional(FLAGS_sample_mib) : std::nullopt};
  const auto tell = [](const std::string& line) { PrintToStderr("{}\n", line); };
  if (FLAGS_documents || FLAGS_tokens) {
    const TokenOptions tokens = {FLAGS_vocab_size, FLAGS_eos, FLAGS_token_bytes, FLAGS_add_eos};
    const PreparedDocuments corpus =
        PrepareDocuments(options, FLAGS_tokens ? std::optional(tokens) : std::nullopt, tell);
    for (const DocumentReport& report : corpus.reports) fmt::print("{}", FormatReport(report));
    fmt::print("vocabulary: {} pieces\n", corpus.info.vocab_size());
    return 0;
  }
  const PreparedCorpus corpus = PrepareCorpus(options, tell);
  for (const PairReport& report : corpus.reports) fmt::print("{}", FormatReport(report));
  fmt::print("vocabulary: {} pieces\n", corpus.info.vocab_size());
  std::fflush(stdout);
  for (const PairReport& report : corpus.reports) PrintToStderr("{}", FormatWarnings(report));
  return 0;
}

const CommandRegistration kPrepare({
    .name = "prepare",
    .summary = "Turn sentences, documents or token files into a corpus for training.",
    .example =
        "deeppipe prepare --train=text/train --valid=text/val --langs=de-en --out=data/de-en",
    .flags =
        {
            {"train", "PREFIX",
             "Reads PREFIX.de and PREFIX.en, or PREFIX.tsv, plain, .gz or .zst. {pair} stands for "
             "de-en or en-de. For documents and tokens, a list of files and folders, with commas.",
             true},
            {"valid", "PREFIX", "Held-out text, named in the same way."},
            {"langs", "PAIRS", "Source and target, as de-en or de-en,fr-en; or one language."},
            {"documents", "",
             "Read .txt and .jsonl files (plain, .gz or .zst), and keep their whitespace."},
            {"tokens", "", "Read a Megatron .idx, an llm.c .bin, or bare tokens."},
            {"eos", "ID", "With --tokens: the id that ends a document."},
            {"token_bytes", "2|4|8",
             "With --tokens: the size of a token in a file without a header."},
            {"add_eos", "", "With --tokens: each file is one document, and lacks that id."},
            {"out", "DATA", "The folder to write.", true},
            {"overwrite", "",
             "Replace a different corpus in --out. Its runs can no longer resume."},
            {"vocab_size", "N",
             "Pieces to learn (default 8000), or with --tokens, the tokeniser's size."},
            {"spm", "FILE", "Your own SentencePiece model, in place of learning one."},
            {"both_directions", "", "Also train each pair from its target to its source."},
            {"max_pieces", "N", "Drops a pair with a longer side (default 1024)."},
            {"sample_mib", "N",
             "Text to learn the vocabulary from, in MiB (default: 4 to 32, by its size)."},
        },
    .run = RunPrepare,
});

}  // namespace
}  // namespace deeppipe
