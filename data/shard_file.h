// What the files of a prepared corpus share, whether they hold pairs or documents. All three
// functions throw UserError.
#pragma once

#include <bit>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>

#include "runtime/error.h"
#include "runtime/io/mapped_file.h"

namespace deeppipe {

static_assert(std::endian::native == std::endian::little, "Files are stored little-endian.");

[[noreturn]] inline void RefuseDamagedShard(const std::filesystem::path& path,
                                            const std::string& how) {
  throw UserError("{} is damaged: {}; copy the corpus again, or rerun `deeppipe prepare`",
                  path.string(), how);
}

inline MappedFile MapShard(const std::filesystem::path& path) {
  try {
    return MappedFile(path);
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::not_enough_memory)
      RefuseDamagedShard(path, error.code().message());
    throw std::system_error(error.code(), "cannot map " + path.string());
  }
}

inline void CheckShardVersion(const std::filesystem::path& path, uint32_t version,
                              uint32_t newest) {
  if (version <= newest) return;
  throw UserError("{} has format version {}, from a newer deeppipe; upgrade, or prepare again",
                  path.string(), version);
}

}  // namespace deeppipe
