#include "runtime/io/checksum.h"

#include <zlib.h>

namespace deeppipe {

uint32_t Crc32(std::span<const std::byte> bytes, uint32_t so_far) {
  if (bytes.empty()) return so_far;
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

}  // namespace deeppipe
