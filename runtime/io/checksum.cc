#include "runtime/io/checksum.h"

#include <zlib.h>

#include <fstream>
#include <vector>

namespace deeppipe {

uint32_t Crc32(std::span<const std::byte> bytes, uint32_t so_far) {
  if (bytes.empty()) return so_far;
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::optional<uint32_t> Crc32OfFile(const std::filesystem::path& path) {
  if (std::error_code absent; !is_regular_file(path, absent)) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  std::vector<char> block(1 << 20);
  uint32_t checksum = 0;
  while (file) {
    file.read(block.data(), std::ssize(block));
    checksum = Crc32(std::as_bytes(std::span(block).first(file.gcount())), checksum);
  }
  return file.eof() ? std::optional(checksum) : std::nullopt;
}

}  // namespace deeppipe
