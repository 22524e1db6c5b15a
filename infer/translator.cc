#include "infer/translator.h"

#include <algorithm>
#include <exception>
#include <optional>
#include <sstream>
#include <vector>

#include "data/text.h"
#include "data/vocabulary.h"
#include "engine/messages.h"
#include "infer/decoder.h"
#include "infer/passages.h"
#include "infer/stored_model.h"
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
  explicit BlockReader(const std::filesystem::path& input)
      : reader_(input.empty() ? LineReader::StandardInput(kInputLines)
                              : LineReader(input, kInputLines)) {}

  // Clean lines, each with its LF; none at the end. A bad line throws only once those before it
  // have been returned.
  std::string Next() {
    constexpr int kLines = 4096;
    constexpr size_t kBytes = 4 << 20;
    std::string block;
    try {
      std::string line;
      for (int i = 0; !error_ && i < kLines && block.size() < kBytes; ++i) {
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
  std::exception_ptr error_;
};

class Translator {
 public:
  Translator(const StoredModel& model, const DecodingRequest& request, std::optional<int32_t> tag)
      : capacity_(model.engine().spec().capacity),
        eos_(model.manifest().corpus().eos_id()),
        learnt_(LongestLearnt(model.manifest())),
        max_tokens_(request.max_tokens),
        vocabulary_(model.manifest().spm_model(), "the model's vocabulary"),
        tag_(tag),
        decoder_(model.engine(), eos_, {NeverEmpty(request.search), Limited(capacity_)}) {}

  std::string Run(const std::string& block) {
    std::vector<Prompt> prompts;
    std::vector<size_t> ends;  // Of each line's prompts.
    std::istringstream lines(block);
    for (std::string line; std::getline(lines, line); ends.push_back(prompts.size()))
      AddPrompts(line, prompts);
    const std::vector<Completion> completions = Complete(prompts);
    std::string text;
    size_t next = 0;
    for (const size_t end : ends) {
      bool cut = false;
      for (const char* gap = ""; next < end; ++next, gap = " ") {
        text += gap + vocabulary_.Decode(completions[next].tokens);
        cut = cut || completions[next].cut;
      }
      text += '\n';
      ++lines_;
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
  SearchOptions NeverEmpty(SearchOptions options) const {
    options.gives_text = [this](int32_t token) { return vocabulary_.GivesText(token); };
    return options;
  }

  // The user's limit, or else this one.
  int Limited(int tokens) const { return std::min(max_tokens_.value_or(tokens), capacity_); }

  // A model drops most of a source that is far longer than any that it has learnt from.
  void AddPrompts(const std::string& line, std::vector<Prompt>& prompts) const {
    const int frame = tag_ ? 2 : 1;
    const auto add = [&](const std::vector<int32_t>& pieces) {
      if (std::ssize(pieces) + frame > capacity_) {
        throw SharedError(
            fmt::format(
                "train.microbatch_tokens={} cannot hold one character of the input; raise it",
                capacity_),
            /*bad_input=*/true);
      }
      prompts.push_back({.source = FrameSide(tag_, pieces, eos_), .prefix = {eos_}});
    };
    if (line.empty()) return;
    const std::vector<int32_t> whole = vocabulary_.Encode(line);
    if (std::ssize(whole) + frame <= std::min(learnt_ * 3 / 2, capacity_)) return add(whole);
    const auto fits = [&](std::string_view passage) {
      return std::ssize(vocabulary_.Encode(passage)) + frame <= std::min(learnt_, capacity_);
    };
    for (const std::string_view passage : Passages(line, fits)) add(vocabulary_.Encode(passage));
  }

  // A search sets its cache aside in advance. So each first gets room for a translation of the
  // usual length, and only those that run out of it are repeated with more.
  std::vector<Completion> Complete(std::vector<Prompt>& prompts) {
    const auto usual = [](const Prompt& prompt) {
      return 2 * static_cast<int>(prompt.source.size()) + 10;
    };
    const auto most = [&](const Prompt& prompt) {
      return Limited(std::max(usual(prompt), 2 * learnt_));
    };
    for (Prompt& prompt : prompts) prompt.max_tokens = std::min(usual(prompt), most(prompt));
    std::vector<Completion> completions = decoder_.Complete(prompts);
    std::vector<Prompt> again;
    std::vector<size_t> places;
    for (size_t i = 0; i < prompts.size(); ++i) {
      if (!completions[i].reached_limit || prompts[i].max_tokens == most(prompts[i])) continue;
      again.emplace_back(prompts[i]).max_tokens = most(prompts[i]);
      places.push_back(i);
    }
    std::vector<Completion> longer = decoder_.Complete(again);
    for (size_t i = 0; i < places.size(); ++i) completions[places[i]] = std::move(longer[i]);
    return completions;
  }

  int capacity_;
  int32_t eos_;
  int learnt_;
  std::optional<int> max_tokens_;
  Vocabulary vocabulary_;
  std::optional<int32_t> tag_;
  Decoder decoder_;
  int64_t lines_ = 0;
  int64_t cut_lines_ = 0;
  int64_t first_cut_line_ = 0;
};

}  // namespace

void Translate(World& world, const DecodingRequest& request, const std::filesystem::path& input,
               const std::string& language) {
  constexpr std::string_view kWhat = "the input to be read";
  std::optional<int32_t> tag;
  std::optional<BlockReader> reader;
  const auto open_input = [&](const proto::Manifest& manifest, proto::Config& config) {
    if (config.model().encoder_layers() == 0) {
      throw UserError("{} is a language model; use `deeppipe generate`",
                      request.model.run.string());
    }
    const int longest = std::max(manifest.corpus().longest_side(), request.max_tokens.value_or(0));
    ConfigureSearch(request, world.size(), longest, config);
    tag = TargetTag(manifest.corpus(), language);
    if (world.is_coordinator() && !reader) world.AwaitUser([&] { reader.emplace(input); });
  };
  const StoredModel model(world, request.model, request.overrides, open_input);
  Translator translator(model, request, tag);
  while (true) {
    std::string block;
    world.Together(
        [&] {
          if (reader) world.AwaitUser([&] { block = reader->Next(); });
        },
        kWhat);
    block = world.Broadcast(block, kWhat);
    if (block.empty()) break;
    PrintResult(world, translator.Run(block));
  }
  translator.WarnOfCuts(world);
}

}  // namespace deeppipe
