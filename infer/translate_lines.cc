#include "infer/translate_lines.h"

#include <algorithm>
#include <exception>
#include <optional>
#include <sstream>
#include <vector>

#include "data/batching/shuffle.h"
#include "data/text/text.h"
#include "data/vocabulary.h"
#include "engine/messages.h"
#include "infer/stored_model.h"
#include "infer/translator.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

constexpr LineOptions kInputLines = {.max_bytes = kMaxInputLineBytes};

// The most tokens on a side that the model can have seen in training.
int LongestLearnt(const proto::Manifest& manifest) {
  const proto::CorpusInfo& corpus = manifest.corpus();
  return corpus.has_longest_side() ? corpus.longest_side()
                                   : manifest.config().train().microbatch_tokens();
}

// Reads lines in blocks, which end early when the input pauses.
class BlockReader {
 public:
  BlockReader(const std::filesystem::path& input, int outputs_a_line)
      : reader_(input.empty() ? LineReader::StandardInput(kInputLines)
                              : LineReader(input, kInputLines)),
        most_lines_(std::max(4096 / outputs_a_line, 16)) {}

  // Clean lines, each with its LF; none at the end. A bad line throws only once those before it
  // have been returned.
  std::string Next() {
    constexpr size_t kBytes = 4 << 20;
    std::string block;
    try {
      std::string line;
      for (int i = 0; !error_ && i < most_lines_ && block.size() < kBytes; ++i) {
        if ((i > 0 && reader_.Pauses()) || !reader_.Next(line)) break;
        block += CleanText(line) + "\n";
      }
    } catch (const UserError&) {
      error_ = std::current_exception();
    }
    if (block.empty() && error_) std::rethrow_exception(error_);
    return block;
  }

 private:
  LineReader reader_;
  int most_lines_;
  std::exception_ptr error_;
};

class Printer {
 public:
  explicit Printer(bool as_list) : as_list_(as_list) {}

  int64_t lines() const { return lines_; }

  std::string Format(std::span<const std::vector<Translation>> by_line) {
    std::string text;
    for (const std::vector<Translation>& translations : by_line) {
      ++lines_;
      for (const Translation& one : translations) {
        if (as_list_) text += fmt::format("{}\t{:.6f}\t", lines_, one.score);
        text += one.text + '\n';
      }
      const bool cut = std::ranges::any_of(translations, &Translation::cut);
      if (cut && cut_lines_++ == 0) first_cut_line_ = lines_;
    }
    return text;
  }

  void WarnOfCuts(const World& world) const {
    if (cut_lines_ == 0) return;
    Warn(world,
         "the translation of {} line(s) was cut at the limit of its length, first at line {}; "
         "--max_tokens raises that limit",
         cut_lines_, first_cut_line_);
  }

 private:
  bool as_list_;
  int64_t lines_ = 0;
  int64_t cut_lines_ = 0;
  int64_t first_cut_line_ = 0;
};

// What someone would need to get the same translations again.
std::string Settings(const StoredModel& model, const DecodingRequest& request,
                     std::optional<int32_t> tag) {
  std::string text = "translating";
  for (const auto& language : model.manifest().corpus().target_languages()) {
    if (language.tag_id() == tag.value_or(0)) text += " into " + language.name();
  }
  const std::vector<int64_t>& steps = model.steps();
  text += steps.size() == 1 ? fmt::format(" with step {}", steps.front())
                            : fmt::format(" with the mean of {} checkpoints from step {} to {}",
                                          steps.size(), steps.back(), steps.front());
  text += fmt::format(", in {}: ", model.engine().spec().PrecisionWord());
  const SearchOptions& search = request.search;
  text += search.sampling
              ? fmt::format("--temperature={} --top_p={} --seed={}", search.sampling->temperature,
                            search.sampling->top_p, request.seed)
              : fmt::format("--beam={}", search.beam);
  text += fmt::format(" --length_penalty={}", search.length_penalty);
  if (request.max_tokens) text += fmt::format(" --max_tokens={}", *request.max_tokens);
  return text;
}

}  // namespace

void TranslateLines(World& world, const DecodingRequest& request, const LinesToTranslate& lines) {
  constexpr std::string_view kWhat = "the input to be read";
  std::optional<int32_t> tag;
  std::optional<BlockReader> reader;
  const auto open_input = [&](const proto::Manifest& manifest, const proto::Config& keys,
                              const proto::Config& config) {
    if (config.model().encoder_layers() == 0) {
      throw UserError("{} is a language model; use `deeppipe generate`",
                      request.model.run.string());
    }
    RequireVocabulary(manifest, request.model.run);
    const int longest = std::max(manifest.corpus().longest_side(), request.max_tokens.value_or(0));
    const StoredModel::Batches shape = {
        BatchesForSearch(request, keys.train(), world.size(), longest)};
    tag = TargetTag(manifest.corpus(), lines.language);
    if (!world.is_coordinator() || reader) return shape;
    const int searches_a_line = request.search.sampling ? request.search.keep : 1;
    world.AwaitUser([&] { reader.emplace(lines.input, searches_a_line); });
    return shape;
  };
  StoredModel model(world, request.model, request.overrides, {"translate", {}, open_input});
  const Vocabulary vocabulary(model.manifest().spm_model(), "the model's vocabulary");
  Translator translator(model.RoomToDecode(), {.vocabulary = vocabulary,
                                               .eos = model.manifest().corpus().eos_id(),
                                               .longest_learnt = LongestLearnt(model.manifest()),
                                               .search = request.search,
                                               .max_tokens = request.max_tokens});
  Say(world, "{}", Settings(model, request, tag));
  Printer printer(lines.as_list);
  while (true) {
    std::string block;
    world.Together(
        [&] {
          if (reader) world.AwaitUser([&] { block = reader->Next(); });
        },
        kWhat);
    std::istringstream texts(world.Broadcast(block, kWhat));
    std::vector<Source> sources;
    for (std::string text; std::getline(texts, text);) {
      const uint64_t key = MixWords(MixWords(request.seed, 0), printer.lines() + sources.size());
      sources.push_back({text, vocabulary.Encode(text), tag, key});
    }
    if (sources.empty()) break;
    PrintResult(world, printer.Format(translator.Translate(sources)));
  }
  printer.WarnOfCuts(world);
}

}  // namespace deeppipe
