// Reads a model's config.json, whichever program wrote it.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "data/text/python_json.h"
#include "runtime/error.h"
#include "runtime/io/files.h"

namespace deeppipe {

inline constexpr int64_t kMaxConfigBytes = 1 << 20;

// Both give an object, or throw UserError.
inline nlohmann::ordered_json ParseJson(std::string_view text, const std::string& origin) {
  using Json = nlohmann::ordered_json;
  const auto shallow = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > 8) throw UserError("{} is nested too deeply to be a model's config", origin);
    return true;
  };
  Json json;
  try {
    json = Json::parse(AsStrictJson(text), shallow);
  } catch (const Json::exception& error) {
    throw UserError("{} is not JSON in UTF-8: {}", origin, error.what());
  }
  if (!json.is_object()) throw UserError("{} must hold one JSON object", origin);
  return json;
}

inline nlohmann::ordered_json ReadJson(const std::filesystem::path& path) {
  return ParseJson(ReadFile(path, kMaxConfigBytes), path.string());
}

}  // namespace deeppipe
