#include "store/transformers/given_tokenizer.h"

#include <algorithm>
#include <map>

#include "store/json_file.h"

namespace deeppipe::transformers {
namespace {

using Json = nlohmann::json;

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kSettings = "tokenizer_config.json";

bool DescribesTheModel(const Texts::value_type& file) {
  return file.first == "config.json" || file.first == "generation_config.json";
}

// A vocabulary is an object of ids, or a list of pieces with their scores.
std::map<int64_t, std::string> TokensOf(const std::string& text, const std::string& origin) {
  std::map<int64_t, std::string> tokens;
  try {
    const Json json = Json::parse(AsStrictJson(text));
    const Json& vocabulary = json.at("model").at("vocab");
    for (const auto& entry : vocabulary.items()) {
      if (vocabulary.is_object()) tokens.emplace(entry.value().get<int64_t>(), entry.key());
      if (vocabulary.is_array()) tokens.emplace(std::ssize(tokens), entry.value().at(0));
    }
    for (const Json& added : json.value("added_tokens", Json::array())) {
      tokens[added.at("id").get<int64_t>()] = added.at("content");
    }
  } catch (const Json::exception& error) {
    throw UserError("{} cannot be read ({}); save the tokeniser again", origin, error.what());
  }
  return tokens;
}

}  // namespace

void AddGivenTokenizer(const std::filesystem::path& folder, const proto::Manifest& manifest,
                       Texts& texts) {
  if (!manifest.spm_model().empty()) {
    throw UserError("the model was trained with its own vocabulary; leave --tokenizer out");
  }
  proto::Manifest holder;
  ReadKeptFiles(folder, "config.json", holder);
  Texts given = KeptTexts(holder, "config.json");
  std::erase_if(given, DescribesTheModel);
  if (!given.contains(kTokenizer)) {
    throw UserError("--tokenizer={} has no {}; give a folder that `save_pretrained` has written",
                    folder.string(), kTokenizer);
  }
  const proto::CorpusInfo& corpus = manifest.corpus();
  const auto tokens = TokensOf(given[kTokenizer], folder / kTokenizer);
  if (!tokens.contains(corpus.eos_id()) || tokens.rbegin()->first >= corpus.vocab_size()) {
    throw UserError(
        "--tokenizer={} has {} tokens, but the model has a vocabulary of {}, and ends a text with "
        "id {}; give the tokeniser that made its token files",
        folder.string(), tokens.size(), corpus.vocab_size(), corpus.eos_id());
  }
  // Without a class of its own, it would be taken for the one that usually goes with the model's.
  auto settings = ParseJson(given.emplace(kSettings, "{}").first->second, folder / kSettings);
  if (settings.value("tokenizer_class", nlohmann::ordered_json()).is_null()) {
    settings["tokenizer_class"] = "PreTrainedTokenizerFast";
    settings.emplace("eos_token", tokens.at(corpus.eos_id()));
    given[kSettings] = settings.dump(2) + "\n";
  }
  std::erase_if(texts, [](const Texts::value_type& file) { return !DescribesTheModel(file); });
  texts.merge(given);
}

}  // namespace deeppipe::transformers
