#include "infer/translator.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <optional>
#include <sstream>
#include <vector>

#include "data/text.h"
#include "data/vocabulary.h"
#include "engine/messages.h"
#include "infer/decoder.h"
#include "infer/stored_model.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

StoredModel OpenModel(const World& world, const DecodingRequest& request, bool translates) {
  if (request.search.beam < 1) throw UserError("--beam must be at least 1");
  if (request.max_tokens < 0) throw UserError("--max_tokens must be at least 1");
  if (!std::isfinite(request.search.length_penalty)) {
    throw UserError("--length_penalty must be a finite number, such as 1");
  }
  StoredModel model = StoredModel::OpenForDecoding(request.model, request.overrides, world.size());
  if ((model.config.model().encoder_layers() > 0) != translates) {
    throw UserError("{} is {}", request.model.string(),
                    translates ? "a language model; use `deeppipe generate`"
                               : "an encoder-decoder; use `deeppipe translate`");
  }
  return model;
}

void Print(const World& world, const std::string& text) {
  if (!world.is_coordinator()) return;
  world.AwaitUser([&] {
    fmt::print("{}", text);
    if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
  });
}

// Reads lines in blocks, which end early when the input pauses.
class BlockReader {
 public:
  explicit BlockReader(const std::filesystem::path& input)
      : reader_(input.empty() ? LineReader::StandardInput() : LineReader(input)) {}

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
  Translator(Engine& engine, const DecodingRequest& request, const StoredModel& model,
             std::optional<int32_t> tag)
      : world_(engine.rank().world),
        capacity_(engine.spec().capacity),
        eos_(model.manifest.corpus().eos_id()),
        max_tokens_(request.max_tokens),
        longest_(max_tokens_ > 0 ? std::min(max_tokens_, capacity_) : capacity_),
        vocabulary_(model.manifest.spm_model(), "the model's vocabulary"),
        tag_(tag),
        decoder_(engine, eos_, {request.search, longest_}) {}

  std::string Run(const std::string& block) {
    std::vector<Prompt> prompts;
    std::vector<bool> blank;
    std::istringstream lines(block);
    for (std::string line; std::getline(lines, line);) {
      ++lines_;
      blank.push_back(line.empty());
      if (!line.empty()) prompts.push_back(PromptFor(line));
    }
    const std::vector<std::vector<int32_t>> results = decoder_.Complete(prompts);
    auto result = results.begin();
    std::string text;
    for (const bool skip : blank) text += (skip ? "" : vocabulary_.Decode(*result++)) + "\n";
    return text;
  }

 private:
  Prompt PromptFor(const std::string& line) const {
    std::vector<int32_t> pieces = vocabulary_.Encode(line);
    const int most = capacity_ - (tag_ ? 2 : 1);
    if (std::ssize(pieces) > most) {
      Warn(world_,
           "line {} is cropped from {} pieces to {}; split it, or raise train.microbatch_tokens",
           lines_, pieces.size(), most);
      pieces.resize(most);
    }
    Prompt prompt = {.source = FrameSide(tag_, pieces, eos_), .prefix = {eos_}};
    const int usual = 2 * static_cast<int>(prompt.source.size()) + 10;
    prompt.max_tokens = max_tokens_ > 0 ? longest_ : std::min(usual, longest_);
    return prompt;
  }

  const World& world_;
  int capacity_;
  int32_t eos_;
  int max_tokens_;
  int longest_;  // Of any output.
  Vocabulary vocabulary_;
  std::optional<int32_t> tag_;
  Decoder decoder_;
  int64_t lines_ = 0;
};

}  // namespace

void Translate(World& world, const DecodingRequest& request, const std::filesystem::path& input,
               const std::string& language) {
  constexpr std::string_view kWhat = "the input to be read";
  StoredModel model;
  std::optional<int32_t> tag;
  std::optional<BlockReader> reader;
  world.Together(
      [&] {
        model = OpenModel(world, request, true);
        tag = TargetTag(model.manifest.corpus(), language);
        if (world.is_coordinator()) world.AwaitUser([&] { reader.emplace(input); });
      },
      kWhat);
  const std::unique_ptr<Engine> engine = model.Load(world, request.average);
  Translator translator(*engine, request, model, tag);
  while (true) {
    std::string block;
    world.Together(
        [&] {
          if (reader) world.AwaitUser([&] { block = reader->Next(); });
        },
        kWhat);
    block = world.Broadcast(block, kWhat);
    if (block.empty()) return;
    Print(world, translator.Run(block));
  }
}

void Generate(World& world, const DecodingRequest& request, const std::string& text) {
  StoredModel model;
  std::optional<Vocabulary> vocabulary;
  Prompt prompt;
  world.Together(
      [&] {
        model = OpenModel(world, request, false);
        if (!IsUtf8Text(text)) throw UserError("--prompt is not UTF-8; convert it with iconv");
        vocabulary.emplace(model.manifest.spm_model(), "the model's vocabulary");
        prompt.prefix = vocabulary->Encode(CleanText(text));
        prompt.prefix.insert(prompt.prefix.begin(), model.manifest.corpus().eos_id());
        const int capacity = model.config.train().microbatch_tokens();
        const int room = capacity - static_cast<int>(prompt.prefix.size()) + 1;
        if (room < 2) {
          throw UserError("--prompt has {} pieces; shorten it, or raise train.microbatch_tokens={}",
                          prompt.prefix.size() - 1, capacity);
        }
        prompt.max_tokens = request.max_tokens > 0 ? std::min(request.max_tokens, room) : room;
      },
      "the prompt to be read");
  const std::unique_ptr<Engine> engine = model.Load(world, request.average);
  std::vector<int32_t> tokens =
      Decoder(*engine, prompt.prefix.front(), {request.search, prompt.HistoryRows()})
          .Complete({&prompt, 1})
          .front();
  tokens.insert(tokens.begin(), prompt.prefix.begin() + 1, prompt.prefix.end());
  Print(world, vocabulary->Decode(tokens) + "\n");
}

}  // namespace deeppipe
