#include "infer/generator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <utility>

#include "data/batching/shuffle.h"
#include "data/documents/text_reader.h"
#include "data/model_input.h"
#include "data/special_ids.h"
#include "data/text/text.h"
#include "data/vocabulary.h"
#include "engine/messages.h"
#include "infer/decoder.h"
#include "infer/stored_model.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"

namespace deeppipe {
namespace {

constexpr int kUsualTokens = 200;
constexpr int kNoWindow = 1 << 30;
constexpr size_t kBlockPrompts = 256;

// The user's prompts as tokens, and their continuations as the user wants to see them.
class Prompts {
 public:
  Prompts(const GenerationInput& input, const proto::Manifest& manifest)
      : input_(input), exact_(manifest.corpus().documents()) {
    if (input.has_ids) {
      for (std::vector<int32_t>& ids : ReadIdLines(input.file, manifest.corpus().vocab_size())) {
        if (ids.empty())
          throw UserError("{} has no id to go on from; give it one", Place(all_.size()));
        all_.push_back({.prefix = std::move(ids)});
      }
      return;
    }
    if (!IsUtf8Text(input.prompt)) throw UserError("--prompt is not UTF-8; convert it with iconv");
    for (const auto& [prompt, text] :
         input.file.empty() ? std::vector<InputText>{{input.prompt}} : ReadTexts(input.file)) {
      texts_.push_back(prompt.empty() ? text : prompt);
    }
    vocabulary_.emplace(manifest.spm_model(), "the model's vocabulary");
    for (std::string_view text : texts_) {
      // A space belongs to the piece that follows it, so the model has not seen a text end with
      // one.
      if (text.ends_with(' ')) text.remove_suffix(1);
      std::vector<int32_t> ids =
          exact_ ? vocabulary_->EncodeExactly(text) : vocabulary_->Encode(CleanText(text));
      ids.insert(ids.begin(), OpenerOf(manifest.corpus()));
      all_.push_back({.prefix = std::move(ids)});
    }
  }

  std::span<const Prompt> all() const { return all_; }

  // Sizes the micro-batch to the prompts, and then their limits to that.
  BatchShape Fit(const DecodingRequest& request, const proto::Config& keys, int ranks, int window) {
    // A search keeps its last place for the end of sentence. With ids, the limit counts only what
    // the model has chosen.
    const int wanted =
        std::min(request.max_tokens.value_or(kUsualTokens), 1 << 20) + (input_.has_ids ? 1 : 0);
    int longest = 1;
    for (size_t i = 0; i < all_.size(); ++i) {
      longest = std::max(longest, static_cast<int>(all_[i].prefix.size()));
      if (longest <= window) continue;
      throw UserError(
          "{} has {} tokens, and the model's window has {}; shorten it, or raise "
          "train.sequence_tokens to read further than the model has learnt to",
          Place(i), longest, window);
    }
    const int most_read = std::min(longest - 2 + wanted, window);
    const BatchShape shape = BatchesForSearch(request, keys.train(), ranks, most_read + 1);
    for (size_t i = 0; i < all_.size(); ++i) {
      const int pieces = static_cast<int>(all_[i].prefix.size()) - 1;
      if (shape.tokens - pieces < 2) {
        throw UserError("{} has {} pieces; shorten it, or raise train.microbatch_tokens={}",
                        Place(i), pieces, shape.tokens);
      }
      all_[i].max_tokens = shape.tokens > window ? wanted : std::min(wanted, shape.tokens - pieces);
      all_[i].key = MixWords(request.seed, i);
    }
    return shape;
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
    if (completion.end) added.push_back(*completion.end);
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
    if (texts_[index].ends_with(' ') && text.starts_with(' ')) text.erase(0, 1);
    return text;
  }

  const GenerationInput& input_;
  bool exact_;  // Whether text is kept as it is.
  std::optional<Vocabulary> vocabulary_;
  std::vector<std::string> texts_;
  std::vector<Prompt> all_;
};

// A model knows nothing of positions past its window. So when a text fills that, the model goes on
// from the window's second half. Returns whether any text did.
bool CompleteInWindows(Decoder& decoder, std::span<const Prompt> prompts, int window,
                       std::vector<Completion>& completions) {
  completions.assign(prompts.size(), {});
  std::vector<size_t> open(prompts.size());
  std::iota(open.begin(), open.end(), 0);
  int round = 0;
  for (; !open.empty(); ++round) {
    std::vector<Prompt> parts;
    for (const size_t i : open) {
      Prompt& part = parts.emplace_back(prompts[i]);
      const std::vector<int32_t>& added = completions[i].tokens;
      if (round > 0) {
        part.prefix.insert(part.prefix.end(), added.begin(), added.end());
        part.prefix.erase(part.prefix.begin(), part.prefix.end() - window / 2);
        part.key = MixWords(part.key, round);
      }
      // The token in a search's last place is dropped, so one more than the window may be read for
      // it.
      part.max_tokens = static_cast<int>(std::min(part.max_tokens - std::ssize(added),
                                                  int64_t{window} - std::ssize(part.prefix) + 2));
    }
    const std::vector<SearchResult> results = decoder.Complete(parts);
    const SearchResult* result = results.data();
    for (const size_t i : std::exchange(open, {})) {
      const Completion& part = (result++)->best.front();
      Completion& whole = completions[i];
      whole.tokens.insert(whole.tokens.end(), part.tokens.begin(), part.tokens.end());
      whole.cut = part.cut;
      whole.end = part.end;
      if (!part.end && std::ssize(whole.tokens) + 1 < prompts[i].max_tokens) open.push_back(i);
    }
  }
  return round > 1;
}

}  // namespace

void Generate(World& world, const DecodingRequest& request, const GenerationInput& input) {
  std::optional<Prompts> prompts;
  int window = 0;
  const auto read_prompts = [&](const proto::Manifest& manifest, const proto::Config& keys,
                                const proto::Config& config) {
    if (config.model().encoder_layers() > 0) {
      throw UserError("{} is an encoder-decoder; use `deeppipe translate`",
                      request.model.run.string());
    }
    if (!input.has_ids) RequireVocabulary(manifest, request.model.run);
    window = std::min(WindowOf(manifest, keys).value_or(kNoWindow), kNoWindow);
    // A pipe can be read only once.
    if (!prompts) prompts.emplace(input, manifest);
    return StoredModel::Batches{prompts->Fit(request, keys, world.size(), window)};
  };
  StoredModel model(world, request.model, request.overrides,
                    {"generate", {"train.sequence_tokens"}, read_prompts});
  world.RequireSame(prompts->Fingerprint(), "input",
                    "give the prompts in a file that all hosts see");
  const std::span<const Prompt> all = prompts->all();
  if (all.empty()) return;
  const proto::CorpusInfo& corpus = model.manifest().corpus();
  SearchOptions search = request.search;
  search.ends = EndsOf(corpus);
  const int most_rows = std::ranges::max(all, {}, &Prompt::HistoryRows).HistoryRows();
  Decoder decoder(model.RoomToDecode(), corpus.eos_id(), {search, std::min(most_rows, window + 1)});
  int cut = 0;
  bool moved = false;
  std::vector<Completion> completions;
  for (size_t next = 0; next < all.size();) {
    const auto block = all.subspan(next, std::min(kBlockPrompts, all.size() - next));
    moved = CompleteInWindows(decoder, block, window, completions) || moved;
    std::string text;
    for (const Completion& completion : completions) {
      text += prompts->Format(next++, completion);
      cut += completion.cut ? 1 : 0;
    }
    PrintResult(world, text);
  }
  if (moved) {
    Warn(world,
         "a text outgrew the model's window of {} tokens, so the model went on from the last {} of "
         "them",
         window, window / 2);
  }
  if (cut == 0) return;
  Warn(world, "{} cut at the limit of {} tokens; raise --max_tokens for more",
       all.size() == 1 ? "the text was" : fmt::format("{} text(s) were", cut),
       all.front().max_tokens - (input.has_ids ? 1 : 0));
}

}  // namespace deeppipe
