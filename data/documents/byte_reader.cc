#include "data/documents/byte_reader.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <utility>

#include "runtime/error.h"

namespace deeppipe {
namespace {

constexpr size_t kBufferBytes = 1 << 17;

std::string ExtensionOf(const std::filesystem::path& path) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  return extension;
}

bool IsZstd(const std::filesystem::path& path) {
  return ExtensionOf(path) == ".zst" || ExtensionOf(path) == ".zstd";
}

}  // namespace

bool IsCompressed(const std::filesystem::path& path) {
  return ExtensionOf(path) == ".gz" || IsZstd(path);
}

std::string InnerExtension(const std::filesystem::path& path) {
  return ExtensionOf(IsCompressed(path) ? path.stem() : path);
}

ByteReader::ByteReader(std::filesystem::path path)
    : path_(std::move(path)),
      file_(gzopen(path_.c_str(), "rb"), gzclose),
      zstd_(IsZstd(path_) ? ZSTD_createDCtx() : nullptr, ZSTD_freeDCtx),
      plain_(kBufferBytes),
      packed_(zstd_ ? kBufferBytes : 0) {
  if (!file_) {
    throw UserError("cannot read {}: {}; check the path", path_.string(), std::strerror(errno));
  }
  // Large corpora are often packed with `zstd --long=31`.
  if (zstd_) ZSTD_DCtx_setParameter(zstd_.get(), ZSTD_d_windowLogMax, 31);
}

size_t ByteReader::ReadRaw(std::vector<char>& to, int64_t line) {
  const int size = gzread(file_.get(), to.data(), to.size());
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) {
    throw UserError("cannot read {}: {}; check the path", path_.string(), std::strerror(errno));
  }
  // zlib passes on whatever does not start as gzip does, even an empty file.
  if (status != Z_OK || (ExtensionOf(path_) == ".gz" && gzdirect(file_.get()) != 0)) {
    throw UserError("{} is a damaged or cut-off gzip file, after line {}; copy it again",
                    path_.string(), line - 1);
  }
  return size;
}

size_t ByteReader::Unpack(int64_t line) {
  ZSTD_outBuffer out = {plain_.data(), plain_.size(), 0};
  while (out.pos == 0) {
    if (unread_.empty()) unread_ = {packed_.data(), ReadRaw(packed_, line)};
    if (unread_.empty() && after_frame_) break;
    ZSTD_inBuffer in = {unread_.data(), unread_.size(), 0};
    const size_t wanted = ZSTD_decompressStream(zstd_.get(), &out, &in);
    if (ZSTD_isError(wanted) != 0 || (wanted > 0 && in.size == 0 && out.pos == 0)) {
      throw UserError("{} is a damaged or cut-off zstd file, after line {}; copy it again",
                      path_.string(), line - 1);
    }
    after_frame_ = wanted == 0;
    unread_.remove_prefix(in.pos);
  }
  return out.pos;
}

bool ByteReader::AppendTo(std::string& text, int64_t line) {
  const size_t size = zstd_ ? Unpack(line) : ReadRaw(plain_, line);
  text.append(plain_.data(), size);
  return size > 0;
}

}  // namespace deeppipe
