// Reads and writes tensors in the safetensors format, one at a time. In memory they are fp32.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/io/files.h"

namespace deeppipe {

struct NamedShape {
  std::string name;
  std::vector<int64_t> shape;

  int64_t size() const {
    return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  }
};

enum class FloatFormat : uint8_t { kF32, kBf16, kF16 };

constexpr int64_t SizeOf(FloatFormat format) { return format == FloatFormat::kF32 ? 4 : 2; }

class SafetensorsWriter {
 public:
  // Their values must then be appended in this order. `content` goes into the metadata, if given.
  SafetensorsWriter(const std::filesystem::path& path, std::span<const NamedShape> tensors,
                    std::string_view content = {}, FloatFormat format = FloatFormat::kF32);

  // The bytes of fp32 numbers. Throws UserError if one is too large for the file's format.
  void Append(std::span<const std::byte> values);
  void Commit() { file_.Commit(); }

 private:
  AtomicFile file_;
  FloatFormat format_;
};

// The constructor and the methods throw UserError.
class SafetensorsReader {
 public:
  // Where `path` is missing, it reads the shards that `path`.index.json lists.
  explicit SafetensorsReader(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::set<std::string> Names() const;
  const std::vector<int64_t>& ShapeOf(const std::string& name) const {
    return entries_.at(name).shape;
  }
  // The tensor that is stored in place of this one, because the two were tied. That is its own name
  // unless the file's metadata says otherwise.
  std::string StoredAs(const std::string& name) const;
  // That the file holds the tensor, in its shape and as floating-point numbers.
  void Require(const NamedShape& tensor) const;
  std::vector<float> Read(const NamedShape& tensor) const;

 private:
  struct Entry {
    std::filesystem::path file;
    std::string dtype;
    std::vector<int64_t> shape;
    uint64_t begin = 0;  // In the file.
    uint64_t bytes = 0;
  };
  void ReadHeader(const std::filesystem::path& file);

  std::filesystem::path path_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace deeppipe
