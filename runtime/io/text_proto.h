// Reads protobuf messages that people write, with errors that name the place and the fix.
#pragma once

#include <google/protobuf/message.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace deeppipe {

// All three check values against their fields' `rule` options, and throw UserError.

// Merges a text-format file into `message`. If the message has a `format_version` field, a file
// whose version is above that field's default is refused.
void MergeTextFile(const std::filesystem::path& path, google::protobuf::Message& message);

// As above, for text that `origin` names in errors.
void MergeText(std::string_view text, const std::string& origin,
               google::protobuf::Message& message);

// Applies `section.key=value`. A string needs no quotes, and a list is written with commas.
void ApplyOverride(std::string_view assignment, google::protobuf::Message& message);

std::string ToText(const google::protobuf::Message& message);

}  // namespace deeppipe
