#include "runtime/io/text_proto.h"

#include <fmt/ranges.h>
#include <glog/logging.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/stubs/common.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <optional>
#include <regex>
#include <sstream>
#include <tuple>
#include <vector>

#include "proto/rule.pb.h"
#include "runtime/error.h"
#include "runtime/io/choice.h"
#include "runtime/io/files.h"
#include "runtime/io/nearest.h"

namespace deeppipe {
namespace {

namespace pb = google::protobuf;

constexpr int64_t kMaxTextBytes = int64_t{256} << 20;
// Of the user's text, in an error. Matching and searching take too long on more.
constexpr size_t kMaxQuotedBytes = 300;

struct FirstError : pb::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int at_line, pb::io::ColumnNumber /*column*/, absl::string_view text) override {
#else
  void AddError(int at_line, pb::io::ColumnNumber /*column*/, const std::string& text) override {
#endif
    if (!message.empty()) return;
    line = at_line + 1;
    message = text.substr(0, kMaxQuotedBytes);
  }
  int line = 0;
  std::string message;
};

void ListKeys(const pb::Descriptor& type, const std::string& prefix, bool with_sections,
              std::vector<std::string>& keys) {
  for (int i = 0; i < type.field_count(); ++i) {
    const pb::FieldDescriptor& field = *type.field(i);
    const std::string key = prefix + std::string(field.name());
    if (field.message_type() == nullptr || with_sections) keys.push_back(key);
    if (field.message_type() != nullptr) {
      ListKeys(*field.message_type(), key + ".", with_sections, keys);
    }
  }
}

std::string UnknownKey(std::string_view key, const pb::Descriptor& root, bool with_sections) {
  std::vector<std::string> keys;
  ListKeys(root, "", with_sections, keys);
  key = key.substr(0, kMaxQuotedBytes);
  const std::string hint = DidYouMean(key, keys);
  const std::string list =
      root.name() == "Config" ? "`deeppipe train --help`" : std::string(root.file()->name());
  return fmt::format("unknown key {}; {}{} lists the keys", key, hint, list);
}

// The dotted path from `type` to its section of the named type, with a final dot.
std::optional<std::string> PathTo(const pb::Descriptor& type, const std::string& section_type) {
  if (type.full_name() == section_type) return "";
  for (int i = 0; i < type.field_count(); ++i) {
    if (const pb::Descriptor* child = type.field(i)->message_type()) {
      if (auto path = PathTo(*child, section_type))
        return fmt::format("{}.{}", type.field(i)->name(), *path);
    }
  }
  return std::nullopt;
}

// Adds the fix to the parser's commonest complaints.
std::string Explain(const std::string& complaint, const pb::Descriptor& root) {
  const std::regex unknown(R"re(Message type "(.*)" has no field named "(.*)")re");
  std::smatch match;
  if (std::regex_search(complaint, match, unknown)) {
    return UnknownKey(PathTo(root, match[1]).value_or("") + match[2].str(), root, true);
  }
  if (complaint.starts_with("Interpreting non ascii")) {
    return "a character that is not ASCII, such as a curly quote or a no-break space; retype it";
  }
  if (complaint.starts_with("Expected string")) return complaint + "; put the value in quotes";
  return complaint;
}

std::optional<double> NumberAt(const pb::Message& message, const pb::FieldDescriptor& field,
                               int index) {
  const pb::Reflection& access = *message.GetReflection();
  switch (field.cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      return index < 0 ? access.GetInt32(message, &field)
                       : access.GetRepeatedInt32(message, &field, index);
    case pb::FieldDescriptor::CPPTYPE_INT64:
      return static_cast<double>(index < 0 ? access.GetInt64(message, &field)
                                           : access.GetRepeatedInt64(message, &field, index));
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      return index < 0 ? access.GetDouble(message, &field)
                       : access.GetRepeatedDouble(message, &field, index);
    default:
      return std::nullopt;
  }
}

// How one value breaks its field's rule, as "is ..., but must be ...". `index` is -1 unless the
// field is a list.
std::optional<std::string> Violation(const pb::Message& message, const pb::FieldDescriptor& field,
                                     int index) {
  const proto::Rule& rule = field.options().GetExtension(proto::rule);
  if (rule.has_one_of()) {
    const pb::Reflection& access = *message.GetReflection();
    const std::string word = index < 0 ? access.GetString(message, &field)
                                       : access.GetRepeatedString(message, &field, index);
    const std::vector<std::string> words = AllowedWords(field);
    if (std::ranges::find(words, word) != words.end()) return std::nullopt;
    return fmt::format("is \"{}\", but must be one of {}", word, fmt::join(words, ", "));
  }
  const std::optional<double> value = NumberAt(message, field, index);
  if (!value) return std::nullopt;
  const auto must_be = [&](std::string_view relation, double bound) {
    return fmt::format("is {}, but must be {} {}", *value, relation, bound);
  };
  if (!std::isfinite(*value)) return fmt::format("is {}, but must be a finite number", *value);
  if (rule.has_min() && *value < rule.min()) return must_be("at least", rule.min());
  if (rule.has_max() && *value > rule.max()) return must_be("at most", rule.max());
  if (rule.has_below() && *value >= rule.below()) return must_be("below", rule.below());
  if (rule.has_above() && *value <= rule.above()) return must_be("above", rule.above());
  return std::nullopt;
}

// `places` holds where each field of `message` stands in the text that `origin` names.
void CheckRules(const pb::Message& message, const std::string& prefix, const std::string& origin,
                const pb::TextFormat::ParseInfoTree& places) {
  const pb::Reflection& access = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    const int count = field->is_repeated() ? access.FieldSize(message, field) : 1;
    for (int i = 0; i < count; ++i) {
      const int index = field->is_repeated() ? i : -1;
      if (field->message_type() != nullptr) {
        CheckRules(index < 0 ? access.GetMessage(message, field)
                             : access.GetRepeatedMessage(message, field, index),
                   fmt::format("{}{}.", prefix, field->name()), origin,
                   *places.GetTreeForNested(field, index));
      } else if (const auto violation = Violation(message, *field, index)) {
        // A list in brackets has one place for all its values.
        const int line = std::max(places.GetLocation(field, index).line,
                                  places.GetLocation(field, std::min(index, 0)).line);
        throw UserError("{}:{}: {}{} {}", origin, line + 1, prefix, field->name(), *violation);
      }
    }
  }
}

// A newer file may have keys that this build lacks, so its version is read leniently.
void CheckVersion(const std::string& text, const std::string& origin, pb::Message& scratch) {
  const pb::FieldDescriptor* field = scratch.GetDescriptor()->FindFieldByName("format_version");
  if (field == nullptr) return;
  FirstError ignored;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&ignored);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(32);
  std::ignore = parser.ParseFromString(text, &scratch);
  const int version = scratch.GetReflection()->GetInt32(scratch, field);
  if (version > field->default_value_int32()) {
    throw UserError("{} has format version {}, but this deeppipe reads up to {}; use a newer one",
                    origin, version, field->default_value_int32());
  }
}

// Protobuf reads a number that starts with 0 as octal, which nobody means by it.
void RefuseOctal(const std::string& text, const std::string& origin) {
  pb::io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
  FirstError ignored;
  pb::io::Tokenizer tokens(&stream, &ignored);
  tokens.set_comment_style(pb::io::Tokenizer::SH_COMMENT_STYLE);
  while (tokens.Next()) {
    const pb::io::Tokenizer::Token& token = tokens.current();
    if (token.type != pb::io::Tokenizer::TYPE_INTEGER || token.text.size() < 2) continue;
    if (token.text[0] != '0' || std::isdigit(token.text[1]) == 0) continue;
    throw UserError("{}:{}: {:.30} would be read as an octal number; leave out its leading zeros",
                    origin, token.line + 1, token.text);
  }
}

// A shell's `seq -w` and `printf %04d` write such numbers.
std::string WithoutLeadingZeros(std::string_view numbers) {
  std::string plain;
  for (const char c : numbers) {
    const size_t size = plain.size();
    const bool after_lone_zero =
        plain.ends_with('0') &&
        (size == 1 || std::string_view("[, -").find(plain[size - 2]) != std::string_view::npos);
    if (after_lone_zero && c >= '0' && c <= '9') plain.pop_back();
    plain += c;
  }
  return plain;
}

std::string_view Expected(const pb::FieldDescriptor& field) {
  if (field.is_repeated()) return "a list such as 3,4,5";
  if (field.cpp_type() == pb::FieldDescriptor::CPPTYPE_BOOL) return "true or false";
  if (field.cpp_type() == pb::FieldDescriptor::CPPTYPE_DOUBLE) return "a number";
  return "a whole number in its range";
}

void SetField(pb::Message& message, const pb::FieldDescriptor& field, std::string_view key,
              std::string value) {
  const pb::Reflection& access = *message.GetReflection();
  access.ClearField(&message, &field);
  if (field.cpp_type() != pb::FieldDescriptor::CPPTYPE_STRING) value = WithoutLeadingZeros(value);
  if (field.is_repeated() && !value.starts_with('[')) value = "[" + value + "]";
  FirstError ignored;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&ignored);
  if (field.is_repeated()
          ? parser.MergeFromString(fmt::format("{}:{}", field.name(), value), &message)
          : parser.ParseFieldValueFromString(value, &field, &message)) {
    return;
  }
  if (field.cpp_type() != pb::FieldDescriptor::CPPTYPE_STRING || field.is_repeated()) {
    throw UserError("{} is \"{}\", but must be {}", key, value, Expected(field));
  }
  access.SetString(&message, &field, value);
}

}  // namespace

void MergeTextFile(const std::filesystem::path& path, pb::Message& message) {
  MergeText(ReadFile(path, kMaxTextBytes), path.string(), message);
}

void MergeText(std::string_view text, const std::string& origin, pb::Message& message) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  if (text.find('\0') != std::string_view::npos) {
    throw UserError("{0} is not UTF-8 text; if it is UTF-16, run `iconv -f UTF-16 -t UTF-8` on it",
                    origin);
  }
  std::string contents(text);
  // With CR alone for line ends, the first comment would hide all that follows it.
  for (size_t at = 0; (at = contents.find('\r', at)) != std::string::npos; ++at) {
    if (contents[at + 1] != '\n') contents[at] = '\n';
  }
  const std::unique_ptr<pb::Message> parsed(message.New());
  CheckVersion(contents, origin, *parsed);
  RefuseOctal(contents, origin);

  FirstError error;
  pb::TextFormat::ParseInfoTree places;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.WriteLocationsTo(&places);
  if (!parser.ParseFromString(contents, parsed.get())) {
    throw UserError("{}:{}: {}", origin, error.line,
                    Explain(error.message, *message.GetDescriptor()));
  }
  CheckRules(*parsed, "", origin, places);
  message.MergeFrom(*parsed);
}

void ApplyOverride(std::string_view assignment, pb::Message& message) {
  const size_t equals = assignment.find('=');
  if (equals == std::string_view::npos) throw UserError("\"{}\" must be key=value", assignment);
  const std::string_view key = assignment.substr(0, equals);

  pb::Message* section = &message;
  const pb::FieldDescriptor* field = nullptr;
  std::istringstream parts{std::string(key)};
  for (std::string part; std::getline(parts, part, '.');) {
    std::ranges::replace(part, '-', '_');
    field = section->GetDescriptor()->FindFieldByName(part);
    if (field == nullptr || field->message_type() == nullptr || field->is_repeated()) break;
    section = section->GetReflection()->MutableMessage(section, field);
  }
  if (field == nullptr || field->message_type() != nullptr || !parts.eof()) {
    throw UserError("{}", UnknownKey(key, *message.GetDescriptor(), false));
  }

  SetField(*section, *field, key, std::string(assignment.substr(equals + 1)));
  const int count = field->is_repeated() ? section->GetReflection()->FieldSize(*section, field) : 1;
  for (int i = 0; i < count; ++i) {
    if (const auto violation = Violation(*section, *field, field->is_repeated() ? i : -1)) {
      throw UserError("{} {}", key, *violation);
    }
  }
}

std::string ToText(const pb::Message& message) {
  pb::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetUseUtf8StringEscaping(true);
  std::string text;
  CHECK(printer.PrintToString(message, &text));
  return text;
}

}  // namespace deeppipe
