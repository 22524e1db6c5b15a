// Reads and writes fp32 tensors in the safetensors format, one at a time.
#pragma once

#include <filesystem>
#include <fstream>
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

class SafetensorsWriter {
 public:
  // Their values must then be appended in this order.
  SafetensorsWriter(const std::filesystem::path& path, std::span<const NamedShape> tensors);

  void Append(std::span<const std::byte> values) { file_.Write(values); }
  void Commit() { file_.Commit(); }

 private:
  AtomicFile file_;
};

// The constructor and the methods throw UserError.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::set<std::string> Names() const;
  const std::vector<int64_t>& ShapeOf(const std::string& name) const {
    return entries_.at(name).shape;
  }
  // That the file holds the tensor, in fp32 and in its shape.
  void Require(const NamedShape& tensor) const;
  std::vector<float> Read(const NamedShape& tensor);

 private:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    uint64_t begin = 0;  // In the file.
    uint64_t bytes = 0;
  };
  [[noreturn]] void Refuse(std::string_view fault) const;

  std::filesystem::path path_;
  std::ifstream file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace deeppipe
