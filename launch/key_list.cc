#include "launch/key_list.h"

#include <fmt/ranges.h>
#include <glog/logging.h>
#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/text_format.h>

#include <map>
#include <regex>
#include <sstream>
#include <vector>

#include "proto/config.pb.h"
#include "runtime/io/choice.h"

namespace deeppipe {
namespace {

namespace pb = google::protobuf;

// A field's place in the schema: the number of its message, and its own within that.
using FieldPlace = std::pair<int, int>;

// The generated code drops the schema's comments, so the build also embeds the schema with them.
constexpr unsigned char kSchema[] = {
#include "config_schema.inc"
};

std::map<FieldPlace, std::string> ReadComments() {
  pb::FileDescriptorSet schema;
  CHECK(schema.ParseFromArray(kSchema, sizeof(kSchema)));
  std::map<FieldPlace, std::string> comments;
  for (const auto& place : schema.file(0).source_code_info().location()) {
    if (place.path_size() == 4 &&
        place.path(0) == pb::FileDescriptorProto::kMessageTypeFieldNumber &&
        place.path(2) == pb::DescriptorProto::kFieldFieldNumber) {
      comments[{place.path(1), place.path(3)}] = place.leading_comments();
    }
  }
  return comments;
}

std::string Heading(const pb::Message& section, const pb::FieldDescriptor& field,
                    const std::string& comment) {
  std::string heading(field.name());
  // Such a key behaves differently once it is set, even to the schema's default.
  const bool follows_others = std::regex_search(comment, std::regex(R"(If\s+it\s+is\s+unset)"));
  if (field.has_default_value() && !follows_others) {
    std::string value;
    pb::TextFormat::PrintFieldValueToString(section, &field, -1, &value);
    std::erase(value, '"');
    heading += "=" + value;
  }
  const std::vector<std::string> words = AllowedWords(field);
  return words.empty() ? heading : fmt::format("{}  (one of {})", heading, fmt::join(words, ", "));
}

}  // namespace

std::string KeyList() {
  const std::map<FieldPlace, std::string> comments = ReadComments();
  const proto::Config config;
  const pb::Descriptor& root = *proto::Config::descriptor();
  std::string list = "Keys, with their defaults:\n";
  for (int i = 0; i < root.field_count(); ++i) {
    const pb::Descriptor* type = root.field(i)->message_type();
    if (type == nullptr) continue;
    const pb::Message& section = proto::Config::GetReflection()->GetMessage(config, root.field(i));
    for (int j = 0; j < type->field_count(); ++j) {
      const std::string& comment = comments.at({type->index(), j});
      list += fmt::format("  {}.{}\n", root.field(i)->name(),
                          Heading(section, *type->field(j), comment));
      std::istringstream lines(comment);
      for (std::string line; std::getline(lines, line);) list += fmt::format("   {}\n", line);
    }
  }
  return list;
}

}  // namespace deeppipe
