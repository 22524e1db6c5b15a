#include "store/kept_files.h"

#include "runtime/io/files.h"

namespace deeppipe {
namespace {

constexpr int64_t kMostKeptBytes = 128 << 20;
constexpr std::string_view kConfig = "config.json";
constexpr std::string_view kKeptFiles[] = {kConfig,
                                           "generation_config.json",
                                           "tokenizer.json",
                                           "tokenizer.model",
                                           "tokenizer_config.json",
                                           "special_tokens_map.json",
                                           "added_tokens.json",
                                           "vocab.json",
                                           "merges.txt",
                                           "chat_template.jinja",
                                           "chat_template.json"};

}  // namespace

void ReadKeptFiles(const std::filesystem::path& folder, const std::string& config_name,
                   proto::Manifest& manifest) {
  for (const std::string_view name : kKeptFiles) {
    const std::filesystem::path path = folder / (name == kConfig ? config_name : name);
    if (std::error_code absent; !exists(path, absent)) continue;
    proto::KeptFile& file = *manifest.add_kept_files();
    file.set_name(std::string(name));
    file.set_contents(ReadFile(path, kMostKeptBytes));
  }
}

Texts KeptTexts(const proto::Manifest& manifest, const std::string& config_name) {
  Texts texts;
  for (const proto::KeptFile& file : manifest.kept_files()) {
    const std::string name = std::filesystem::path(file.name()).filename();
    texts[name == kConfig ? config_name : name] = file.contents();
  }
  return texts;
}

}  // namespace deeppipe
