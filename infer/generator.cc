#include "infer/generator.h"

#include <algorithm>
#include <optional>

#include "data/batching/shuffle.h"
#include "data/text.h"
#include "data/vocabulary.h"
#include "engine/messages.h"
#include "infer/decoder.h"
#include "infer/stored_model.h"
#include "runtime/error.h"

namespace deeppipe {
namespace {

constexpr int kUsualTokens = 200;

// Pieces say whether a space comes before them only in the company of those before.
std::string Continuation(const Vocabulary& vocabulary, std::vector<int32_t> prefix,
                         std::span<const int32_t> added) {
  const std::string before = vocabulary.Decode(prefix);
  prefix.insert(prefix.end(), added.begin(), added.end());
  const std::string after = vocabulary.Decode(prefix);
  return after.starts_with(before) ? after.substr(before.size()) : vocabulary.Decode(added);
}

}  // namespace

void Generate(World& world, const DecodingRequest& request, const std::string& text) {
  std::optional<Vocabulary> vocabulary;
  Prompt prompt;
  const auto read_prompt = [&](const proto::Manifest& manifest, proto::Config& config) {
    if (config.model().encoder_layers() > 0) {
      throw UserError("{} is an encoder-decoder; use `deeppipe translate`",
                      request.model.run.string());
    }
    if (!IsUtf8Text(text)) throw UserError("--prompt is not UTF-8; convert it with iconv");
    vocabulary.emplace(manifest.spm_model(), "the model's vocabulary");
    prompt.prefix = vocabulary->Encode(CleanText(text));
    prompt.prefix.insert(prompt.prefix.begin(), manifest.corpus().eos_id());
    const int pieces = static_cast<int>(prompt.prefix.size()) - 1;
    const int wanted = std::min(request.max_tokens.value_or(kUsualTokens), 1 << 20);
    ConfigureSearch(request, world.size(), pieces + wanted, config);
    const int capacity = config.train().microbatch_tokens();
    if (capacity - pieces < 2) {
      throw UserError("--prompt has {} pieces; shorten it, or raise train.microbatch_tokens={}",
                      pieces, capacity);
    }
    prompt.max_tokens = std::min(wanted, capacity - pieces);
  };
  prompt.key = MixWords(request.seed, 0);
  StoredModel model(world, request.model, request.overrides, read_prompt);
  const Completion completion =
      Decoder(model.RoomToDecode(), prompt.prefix.front(), {request.search, prompt.HistoryRows()})
          .Complete({&prompt, 1})
          .front()
          .best.front();
  std::string added = Continuation(*vocabulary, prompt.prefix, completion.tokens);
  if (text.ends_with(' ') && added.starts_with(' ')) added.erase(0, 1);
  PrintResult(world, text + added + "\n");
  if (completion.cut)
    Warn(world, "the text was cut at {} tokens; raise --max_tokens for more", prompt.max_tokens);
}

}  // namespace deeppipe
