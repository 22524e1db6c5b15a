#include "runtime/io/choice.h"

#include <fmt/ranges.h>
#include <glog/logging.h>

#include <cctype>

#include "proto/rule.pb.h"
#include "runtime/error.h"

namespace deeppipe {
namespace pb = google::protobuf;

std::string WordOf(const pb::EnumValueDescriptor& value) {
  if (value.options().HasExtension(proto::word)) return value.options().GetExtension(proto::word);
  std::string word(value.name());
  for (char& letter : word) letter = static_cast<char>(std::tolower(letter));
  return word;
}

std::vector<std::string> AllWords(const pb::EnumDescriptor& type) {
  std::vector<std::string> words;
  for (int i = 0; i < type.value_count(); ++i) words.push_back(WordOf(*type.value(i)));
  return words;
}

std::vector<std::string> AllowedWords(const pb::FieldDescriptor& field) {
  const proto::Rule& rule = field.options().GetExtension(proto::rule);
  if (!rule.has_one_of()) return {};
  const std::string name = fmt::format("{}.{}", field.file()->package(), rule.one_of());
  const pb::EnumDescriptor* type = field.file()->pool()->FindEnumTypeByName(name);
  CHECK(type != nullptr) << "the schema has no enum " << name;
  return AllWords(*type);
}

int NumberOfWord(const pb::EnumDescriptor& type, std::string_view word) {
  for (int i = 0; i < type.value_count(); ++i) {
    if (WordOf(*type.value(i)) == word) return type.value(i)->number();
  }
  // What users write is checked as it is read, so this word comes from a checkpoint.
  throw UserError("this deeppipe knows {}, but not \"{}\"; use a newer one",
                  fmt::join(AllWords(type), ", "), word);
}

}  // namespace deeppipe
