#include "engine/used_keys.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/error.h"

namespace deeppipe {

std::vector<std::string> KeysSetIn(const proto::Config& config) {
  const auto set_in = [](const google::protobuf::Message& message) {
    std::vector<const google::protobuf::FieldDescriptor*> fields;
    message.GetReflection()->ListFields(message, &fields);
    return fields;
  };
  std::vector<std::string> keys;
  for (const auto* section : set_in(config)) {
    if (section->message_type() == nullptr) continue;
    for (const auto* key : set_in(proto::Config::GetReflection()->GetMessage(config, section))) {
      keys.push_back(fmt::format("{}.{}", section->name(), key->name()));
    }
  }
  return keys;
}

void RequireUsedKeys(const proto::Config& keys, std::span<const std::string_view> used,
                     std::string_view command) {
  for (const std::string& key : KeysSetIn(keys)) {
    if (std::ranges::count(used, key) > 0) continue;
    throw UserError("{} would ignore {}; leave it out. It takes {}", command, key,
                    fmt::join(used, ", "));
  }
}

}  // namespace deeppipe
