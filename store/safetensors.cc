#include "store/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/error.h"
#include "runtime/tensor.h"

namespace deeppipe {
namespace {

// The library would cast any other number, such as 1.5 or 1e40.
bool IsCount(const nlohmann::json& value) {
  return value.is_number_unsigned() && std::in_range<int64_t>(value.get<uint64_t>());
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::span<const NamedShape> tensors)
    : file_(path) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const NamedShape& tensor : tensors) {
    const int64_t end = offset + tensor.size() * SizeOf(DType::kF32);
    header[tensor.name] = {
        {"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  // Trailing spaces are allowed, and align the values.
  std::string text = header.dump();
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  file_.Write(std::as_bytes(std::span(&length, 1)));
  file_.Write(text);
}

void SafetensorsReader::Refuse(std::string_view fault) const {
  throw UserError("{} is not a whole safetensors file: {}; write or copy it again", path_.string(),
                  fault);
}

SafetensorsReader::SafetensorsReader(std::filesystem::path path)
    : path_(std::move(path)), file_(path_, std::ios::binary) {
  constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path_, error);
  if (error) throw UserError("cannot read {}: {}; check the path", path_.string(), error.message());
  uint64_t length = 0;
  file_.read(reinterpret_cast<char*>(&length), sizeof(length));
  if (!file_ || length > size - sizeof(length)) Refuse("it ends within its header");
  if (length > kMaxHeaderBytes) Refuse("its header is over the limit of 100 MB");
  std::string text(length, ' ');
  file_.read(text.data(), std::ssize(text));

  const uint64_t start = sizeof(length) + length;
  // Each entry is taken as it ends and then dropped, so the header is never held as a tree.
  std::string name;
  using Json = nlohmann::json;
  const auto take = [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth > 3) Refuse("its header is nested too deeply");
    if (depth == 1 && event == Json::parse_event_t::key) name = value;
    if (depth != 1 || event != Json::parse_event_t::object_end) return true;
    if (name == "__metadata__") return false;
    for (const char* key : {"data_offsets", "shape"}) {
      if (!std::ranges::all_of(value.at(key), IsCount))
        Refuse(fmt::format("{} has a wrong {}", name, key));
    }
    const std::array<uint64_t, 2> offsets = value.at("data_offsets");
    if (offsets[0] > offsets[1] || offsets[1] > size - start) Refuse("it ends before " + name);
    entries_[name] = {value.at("dtype"), value.at("shape"), start + offsets[0],
                      offsets[1] - offsets[0]};
    return false;
  };
  try {
    if (!Json::parse(text, take).is_object()) Refuse("its header is not a JSON object");
  } catch (const Json::exception& fault) {
    Refuse(fault.what());
  }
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
  if (entry.dtype != "F32") {
    throw UserError("{}: {} is {}; save it as F32", path_.string(), tensor.name, entry.dtype);
  }
  if (std::cmp_not_equal(entry.bytes, tensor.size() * SizeOf(DType::kF32))) {
    Refuse("the size of " + tensor.name + " contradicts its shape");
  }
}

std::vector<float> SafetensorsReader::Read(const NamedShape& tensor) {
  Require(tensor);
  std::vector<float> values(tensor.size());
  file_.seekg(static_cast<std::streamoff>(entries_.at(tensor.name).begin));
  file_.read(reinterpret_cast<char*>(values.data()), tensor.size() * SizeOf(DType::kF32));
  if (!file_) Refuse(tensor.name + " cannot be read");
  return values;
}

}  // namespace deeppipe
