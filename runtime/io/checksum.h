// The checksum of every file that deeppipe writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace deeppipe {

uint32_t Crc32(std::span<const std::byte> bytes, uint32_t so_far = 0);

}  // namespace deeppipe
