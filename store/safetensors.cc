#include "store/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/bf16.h"
#include "runtime/error.h"
#include "runtime/tensor.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

[[noreturn]] void Refuse(const fs::path& file, std::string_view fault) {
  throw UserError("{} is not a whole safetensors file: {}; write or copy it again", file.string(),
                  fault);
}

template <typename Number>
Number Load(const char* bytes) {
  Number number;
  std::memcpy(&number, bytes, sizeof(number));
  return number;
}

float FromHalf(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int mantissa = (bits & 1023) + (exponent > 0 ? 1024 : 0);
  const float size = exponent == 31
                         ? INFINITY
                         : std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - 25);
  return bits >> 15 == 0 ? size : -size;
}

// Rounds to nearest, ties to even.
uint16_t ToHalf(float value) {
  const float size = std::abs(value);
  if (!(size < 65520)) {
    throw UserError("the weight {} is too large for fp16; leave --dtype out", value);
  }
  const int exponent = std::max(std::ilogb(size), -14);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return (std::signbit(value) ? 1 << 15 : 0) + ((exponent + 14) << 10) + steps;
}

struct NumberFormat {
  std::string_view name;
  int64_t bytes;
  float (*widen)(const char*);
};
// In the order of FloatFormat.
constexpr NumberFormat kFormats[] = {
    {"F32", 4, Load<float>},
    {"BF16", 2,
     [](const char* at) { return std::bit_cast<float>(uint32_t{Load<uint16_t>(at)} << 16); }},
    {"F16", 2, [](const char* at) { return FromHalf(Load<uint16_t>(at)); }}};

const NumberFormat* FormatNamed(std::string_view name) {
  const NumberFormat* format = std::ranges::find(kFormats, name, &NumberFormat::name);
  return format == std::end(kFormats) ? nullptr : format;
}

std::set<std::string> ShardsOf(const fs::path& index) {
  const auto shallow = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > 8) Refuse(index, "it is nested too deeply");
    return true;
  };
  std::set<std::string> shards;
  try {
    const Json listed = Json::parse(ReadFile(index, kMaxHeaderBytes), shallow);
    for (const Json& shard : listed.at("weight_map"))
      shards.insert(fs::path(shard.get<std::string>()).filename());
  } catch (const Json::exception& fault) {
    Refuse(index, fault.what());
  }
  return shards;
}

// The library would cast any other number, such as 1.5 or 1e40.
bool IsCount(const nlohmann::json& value) {
  return value.is_number_unsigned() && std::in_range<int64_t>(value.get<uint64_t>());
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::span<const NamedShape> tensors, std::string_view content,
                                     FloatFormat format)
    : file_(path), format_(format) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  if (!content.empty()) header["__metadata__"]["content"] = content;
  int64_t offset = 0;
  for (const NamedShape& tensor : tensors) {
    const int64_t end = offset + tensor.size() * SizeOf(format);
    header[tensor.name] = {{"dtype", kFormats[static_cast<int>(format)].name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  // Trailing spaces are allowed, and align the values.
  std::string text = header.dump();
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  file_.Write(std::as_bytes(std::span(&length, 1)));
  file_.Write(text);
}

void SafetensorsWriter::Append(std::span<const std::byte> values) {
  if (format_ == FloatFormat::kF32) return file_.Write(values);
  std::vector<uint16_t> halves(values.size() / sizeof(float));
  for (size_t i = 0; i < halves.size(); ++i) {
    const auto value = Load<float>(reinterpret_cast<const char*>(&values[i * sizeof(float)]));
    halves[i] = format_ == FloatFormat::kBf16 ? ToBf16(value).bits : ToHalf(value);
  }
  file_.Write(std::as_bytes(std::span(halves)));
}

SafetensorsReader::SafetensorsReader(fs::path path) : path_(std::move(path)) {
  const fs::path index = path_.string() + ".index.json";
  std::error_code absent;
  if (fs::exists(path_, absent) || !fs::exists(index, absent)) {
    ReadHeader(path_);
    return;
  }
  path_ = index;
  for (const std::string& shard : ShardsOf(index)) ReadHeader(index.parent_path() / shard);
}

void SafetensorsReader::ReadHeader(const fs::path& file) {
  std::error_code error;
  const uint64_t size = fs::file_size(file, error);
  if (error) throw UserError("cannot read {}: {}; check the path", file.string(), error.message());
  std::ifstream stream(file, std::ios::binary);
  uint64_t length = 0;
  stream.read(reinterpret_cast<char*>(&length), sizeof(length));
  if (!stream || length > size - sizeof(length)) Refuse(file, "it ends within its header");
  if (length > kMaxHeaderBytes) Refuse(file, "its header is over the limit of 100 MB");
  std::string text(length, ' ');
  stream.read(text.data(), std::ssize(text));

  const uint64_t start = sizeof(length) + length;
  // Each entry is taken as it ends and then dropped, so the header is never held as a tree.
  std::string name;
  const auto take = [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth > 3) Refuse(file, "its header is nested too deeply");
    if (depth == 1 && event == Json::parse_event_t::key) name = value;
    if (depth != 1 || event != Json::parse_event_t::object_end) return true;
    if (name == "__metadata__") {
      metadata_.merge(value.get<std::map<std::string, std::string>>());
      return false;
    }
    for (const char* key : {"data_offsets", "shape"}) {
      if (!std::ranges::all_of(value.at(key), IsCount))
        Refuse(file, fmt::format("{} has a wrong {}", name, key));
    }
    const std::array<uint64_t, 2> offsets = value.at("data_offsets");
    if (offsets[0] > offsets[1] || offsets[1] > size - start)
      Refuse(file, "it ends before " + name);
    if (entries_.contains(name)) Refuse(file, name + " is stored twice");
    entries_[name] = {file, value.at("dtype"), value.at("shape"), start + offsets[0],
                      offsets[1] - offsets[0]};
    return false;
  };
  try {
    if (!Json::parse(text, take).is_object()) Refuse(file, "its header is not a JSON object");
  } catch (const Json::exception& fault) {
    Refuse(file, fault.what());
  }
}

std::string SafetensorsReader::StoredAs(const std::string& name) const {
  const auto tied = metadata_.find(name);
  return tied != metadata_.end() && !entries_.contains(name) ? tied->second : name;
}

std::set<std::string> SafetensorsReader::Names() const {
  std::set<std::string> names;
  for (const auto& [name, entry] : entries_) names.insert(name);
  return names;
}

void SafetensorsReader::Require(const NamedShape& tensor) const {
  const auto found = entries_.find(tensor.name);
  if (found == entries_.end()) {
    throw UserError("{} lacks the tensor {}; add it, or correct config.json", path_.string(),
                    tensor.name);
  }
  const Entry& entry = found->second;
  if (entry.shape != tensor.shape) {
    throw UserError("{}: {} has the shape [{}], but config.json asks for [{}]; correct one of them",
                    path_.string(), tensor.name, fmt::join(entry.shape, ", "),
                    fmt::join(tensor.shape, ", "));
  }
  const NumberFormat* format = FormatNamed(entry.dtype);
  if (format == nullptr) {
    throw UserError("{}: {} is {}; save it as F32, BF16 or F16", path_.string(), tensor.name,
                    entry.dtype);
  }
  if (std::cmp_not_equal(entry.bytes, tensor.size() * format->bytes)) {
    Refuse(entry.file, "the size of " + tensor.name + " contradicts its shape");
  }
}

std::vector<float> SafetensorsReader::Read(const NamedShape& tensor) const {
  Require(tensor);
  const Entry& entry = entries_.at(tensor.name);
  std::vector<char> bytes(entry.bytes);
  std::ifstream stream(entry.file, std::ios::binary);
  stream.seekg(static_cast<std::streamoff>(entry.begin)).read(bytes.data(), std::ssize(bytes));
  if (!stream) Refuse(entry.file, tensor.name + " cannot be read");
  const NumberFormat& format = *FormatNamed(entry.dtype);
  std::vector<float> values(tensor.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = format.widen(&bytes[i * format.bytes]);
  return values;
}

}  // namespace deeppipe
