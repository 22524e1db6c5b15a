// The checksum of every file that deeppipe writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

namespace deeppipe {

uint32_t Crc32(std::span<const std::byte> bytes, uint32_t so_far = 0);

// Of the file's bytes. It is empty if they cannot be read.
std::optional<uint32_t> Crc32OfFile(const std::filesystem::path& path);

}  // namespace deeppipe
