#include "infer/generator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/documents/text_reader.h"
#include "data/model_input.h"
#include "data/text.h"
#include "data/vocabulary.h"
#include "engine/messages.h"
#include "infer/decoder.h"
#include "infer/stored_model.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"

namespace deeppipe {
namespace {

constexpr int kUsualTokens = 200;
constexpr size_t kBlockPrompts = 256;

// The user's prompts as tokens, and their continuations as the user wants to see them.
class Prompts {
 public:
  Prompts(const GenerationInput& input, const proto::Manifest& manifest)
      : input_(input), eos_(manifest.corpus().eos_id()), exact_(manifest.corpus().documents()) {
    if (input.has_ids) {
      for (std::vector<int32_t>& ids : ReadIdLines(input.file, manifest.corpus().vocab_size())) {
        if (ids.empty())
          throw UserError("{} has no id to go on from; give it one", Place(all_.size()));
        all_.push_back({.prefix = std::move(ids)});
      }
      return;
    }
    if (!IsUtf8Text(input.prompt)) throw UserError("--prompt is not UTF-8; convert it with iconv");
    texts_ = input.file.empty() ? std::vector{input.prompt} : ReadTexts(input.file);
    vocabulary_.emplace(manifest.spm_model(), "the model's vocabulary");
    for (const std::string& text : texts_) {
      std::vector<int32_t> ids =
          exact_ ? vocabulary_->EncodeExactly(text) : vocabulary_->Encode(CleanText(text));
      ids.insert(ids.begin(), eos_);
      all_.push_back({.prefix = std::move(ids)});
    }
  }

  std::span<const Prompt> all() const { return all_; }

  // Sizes the config's micro-batch to the prompts, and then their limits to that.
  void Fit(const DecodingRequest& request, int ranks, proto::Config& config) {
    // A search keeps its last place for the end of sentence. With ids, the limit counts only what
    // the model has chosen.
    const int wanted =
        std::min(request.max_tokens.value_or(kUsualTokens), 1 << 20) + (input_.has_ids ? 1 : 0);
    size_t longest = 1;
    for (const Prompt& prompt : all_) longest = std::max(longest, prompt.prefix.size());
    ConfigureSearch(request, ranks, static_cast<int>(longest) - 1 + wanted, config);
    const int capacity = config.train().microbatch_tokens();
    for (size_t i = 0; i < all_.size(); ++i) {
      const int pieces = static_cast<int>(all_[i].prefix.size()) - 1;
      if (capacity - pieces < 2) {
        throw UserError("{} has {} pieces; shorten it, or raise train.microbatch_tokens={}",
                        Place(i), pieces, capacity);
      }
      all_[i].max_tokens = std::min(wanted, capacity - pieces);
      all_[i].key = MixWords(request.seed, i);
    }
  }

  std::string Fingerprint() const {
    uint32_t checksum = 0;
    for (const Prompt& prompt : all_)
      checksum = Crc32(std::as_bytes(std::span(prompt.prefix)), checksum);
    return fmt::format("{} {}", all_.size(), checksum);
  }

  std::string Format(size_t index, const Completion& completion) const {
    const Prompt& prompt = all_[index];
    const auto as_json = [](const auto& start, const auto& rest) {
      const nlohmann::ordered_json line = {{"prompt", start}, {"continuation", rest}};
      return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
    };
    if (!input_.has_ids) {
      const std::string added = Continuation(index, completion.tokens);
      return input_.as_json ? as_json(texts_[index], added) : texts_[index] + added + "\n";
    }
    std::vector<int32_t> added = completion.tokens;
    if (std::ssize(added) + 1 < prompt.max_tokens) added.push_back(eos_);
    if (input_.as_json) return as_json(prompt.prefix, added);
    return fmt::format("{} {}\n", fmt::join(prompt.prefix, " "), fmt::join(added, " "));
  }

 private:
  std::string Place(size_t index) const {
    if (input_.file.empty()) return "--prompt";
    if (IsJsonLines(input_.file))
      return fmt::format("text {} of {}", index + 1, input_.file.string());
    return fmt::format("{}:{}: the prompt", input_.file.string(), index + 1);
  }

  std::string Decode(std::span<const int32_t> ids) const {
    return exact_ ? vocabulary_->DecodeExactly(ids) : vocabulary_->Decode(ids);
  }

  // Pieces say whether a space comes before them only in the company of those before.
  std::string Continuation(size_t index, std::span<const int32_t> added) const {
    std::vector<int32_t> ids = all_[index].prefix;
    const std::string before = Decode(ids);
    ids.insert(ids.end(), added.begin(), added.end());
    const std::string after = Decode(ids);
    std::string text = after.starts_with(before) ? after.substr(before.size()) : Decode(added);
    if (!exact_ && texts_[index].ends_with(' ') && text.starts_with(' ')) text.erase(0, 1);
    return text;
  }

  const GenerationInput& input_;
  int32_t eos_;
  bool exact_;  // Whether text is kept as it is.
  std::optional<Vocabulary> vocabulary_;
  std::vector<std::string> texts_;
  std::vector<Prompt> all_;
};

}  // namespace

void Generate(World& world, const DecodingRequest& request, const GenerationInput& input) {
  std::optional<Prompts> prompts;
  const auto read_prompts = [&](const proto::Manifest& manifest, proto::Config& config) {
    if (config.model().encoder_layers() > 0) {
      throw UserError("{} is an encoder-decoder; use `deeppipe translate`",
                      request.model.run.string());
    }
    if (!input.has_ids) RequireVocabulary(manifest, request.model.run);
    // A pipe can be read only once.
    if (!prompts) prompts.emplace(input, manifest);
    prompts->Fit(request, world.size(), config);
  };
  StoredModel model(world, request.model, request.overrides, read_prompts);
  world.RequireSame(prompts->Fingerprint(), "input",
                    "give the prompts in a file that all hosts see");
  const std::span<const Prompt> all = prompts->all();
  if (all.empty()) return;
  const int most_rows = std::ranges::max(all, {}, &Prompt::HistoryRows).HistoryRows();
  Decoder decoder(model.RoomToDecode(), model.manifest().corpus().eos_id(),
                  {request.search, most_rows});
  int cut = 0;
  for (size_t next = 0; next < all.size();) {
    std::string text;
    for (const SearchResult& result :
         decoder.Complete(all.subspan(next, std::min(kBlockPrompts, all.size() - next)))) {
      text += prompts->Format(next++, result.best.front());
      cut += result.best.front().cut ? 1 : 0;
    }
    PrintResult(world, text);
  }
  if (cut == 0) return;
  Warn(world, "{} cut at the limit of {} tokens; raise --max_tokens for more",
       all.size() == 1 ? "the text was" : fmt::format("{} text(s) were", cut),
       all.front().max_tokens - (input.has_ids ? 1 : 0));
}

}  // namespace deeppipe
