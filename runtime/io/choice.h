// Converts between a word that users write, such as "pre_ln", and its value in the schema's enum.
#pragma once

#include <google/protobuf/descriptor.h>
#include <google/protobuf/generated_enum_reflection.h>

#include <string>
#include <string_view>
#include <vector>

namespace deeppipe {

std::string WordOf(const google::protobuf::EnumValueDescriptor& value);
std::vector<std::string> AllWords(const google::protobuf::EnumDescriptor& type);
// The words that the field's `one_of` rule allows. There are none if it has no such rule.
std::vector<std::string> AllowedWords(const google::protobuf::FieldDescriptor& field);
// Throws UserError if no value has that word.
int NumberOfWord(const google::protobuf::EnumDescriptor& type, std::string_view word);

template <typename Enum>
Enum ChoiceOf(std::string_view word) {
  return static_cast<Enum>(NumberOfWord(*google::protobuf::GetEnumDescriptor<Enum>(), word));
}

template <typename Enum>
std::string WordOf(Enum choice) {
  return WordOf(*google::protobuf::GetEnumDescriptor<Enum>()->FindValueByNumber(choice));
}

template <typename Enum>
std::vector<Enum> AllChoices() {
  const google::protobuf::EnumDescriptor& type = *google::protobuf::GetEnumDescriptor<Enum>();
  std::vector<Enum> choices;
  for (int i = 0; i < type.value_count(); ++i) {
    choices.push_back(static_cast<Enum>(type.value(i)->number()));
  }
  return choices;
}

}  // namespace deeppipe
