#include "data/text/byte_reader.h"

#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <new>
#include <optional>
#include <span>
#include <utility>

#include "runtime/error.h"

namespace deeppipe {

class Unpacker {
 public:
  virtual ~Unpacker() = default;
  virtual std::string_view name() const = 0;
  // Takes bytes from the start of `packed`. Returns how many it wrote, or nothing if it met damage.
  virtual std::optional<size_t> Unpack(std::string_view& packed, std::span<char> plain) = 0;
  // Only then may the file end.
  bool after_member() const { return after_member_; }

 protected:
  bool after_member_ = false;
};

namespace {

constexpr size_t kBufferBytes = 1 << 17;
constexpr std::string_view kGzipStart = "\x1F\x8B";
constexpr std::string_view kZstdStart = "\x28\xB5\x2F\xFD";
constexpr std::string_view kSkippedFrameStart = "\x50\x2A\x4D\x18";  // As pzstd's files start.

class Gzip final : public Unpacker {
 public:
  Gzip() {
    if (inflateInit2(&stream_, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }
  Gzip(const Gzip&) = delete;
  Gzip& operator=(const Gzip&) = delete;

  std::string_view name() const override { return "gzip"; }

  std::optional<size_t> Unpack(std::string_view& packed, std::span<char> plain) override {
    if (after_member_) {
      // Tape archives pad with zeros, and a loop in a shell may leave a newline.
      constexpr std::string_view kPadding("\0\r\n", 3);
      packed.remove_prefix(std::min(packed.find_first_not_of(kPadding), packed.size()));
      if (packed.empty()) return 0;
      inflateReset(&stream_);
    }
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data()));
    stream_.avail_in = packed.size();
    stream_.next_out = reinterpret_cast<Bytef*>(plain.data());
    stream_.avail_out = plain.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) return std::nullopt;
    after_member_ = status == Z_STREAM_END;
    packed.remove_prefix(packed.size() - stream_.avail_in);
    return plain.size() - stream_.avail_out;
  }

 private:
  z_stream stream_ = {};
};

class Zstd final : public Unpacker {
 public:
  Zstd() {
    if (!context_) throw std::bad_alloc();
    // Large corpora are often packed with `zstd --long=31`.
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, 31);
  }

  std::string_view name() const override { return "zstd"; }

  std::optional<size_t> Unpack(std::string_view& packed, std::span<char> plain) override {
    if (after_member_ && packed.empty()) return 0;
    ZSTD_inBuffer in = {packed.data(), packed.size(), 0};
    ZSTD_outBuffer out = {plain.data(), plain.size(), 0};
    const size_t wanted = ZSTD_decompressStream(context_.get(), &out, &in);
    if (ZSTD_isError(wanted) != 0) return std::nullopt;
    after_member_ = wanted == 0;
    packed.remove_prefix(in.pos);
    return out.pos;
  }

 private:
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

std::string ExtensionOf(const std::filesystem::path& path) {
  std::string extension = path.extension();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  return extension;
}

}  // namespace

bool HasCompressedName(const std::filesystem::path& path) {
  const std::string extension = ExtensionOf(path);
  return extension == ".gz" || extension == ".zst" || extension == ".zstd";
}

std::string InnerExtension(const std::filesystem::path& path) {
  return ExtensionOf(HasCompressedName(path) ? path.stem() : path);
}

ByteReader::ByteReader(std::filesystem::path path, File file)
    : path_(std::move(path)), file_(std::move(file)), raw_(kBufferBytes) {}

ByteReader::ByteReader(std::filesystem::path path)
    : ByteReader(std::move(path), {nullptr, std::fclose}) {
  file_.reset(std::fopen(path_.c_str(), "rbe"));
  if (!file_) CannotRead();
}

ByteReader ByteReader::StandardInput() {
  return {"/dev/stdin", {stdin, [](std::FILE* /*stays_open*/) { return 0; }}};
}

ByteReader::ByteReader(ByteReader&&) noexcept = default;
ByteReader& ByteReader::operator=(ByteReader&&) noexcept = default;
ByteReader::~ByteReader() = default;

void ByteReader::CannotRead() const {
  throw UserError("cannot read {}: {}; check the path", path_.string(), std::strerror(errno));
}

void ByteReader::Damaged(std::string_view format, int64_t lines) const {
  throw UserError("{} is a damaged or cut-off {} file, after line {}; copy it again",
                  path_.string(), format, lines);
}

bool ByteReader::ReadMore() {
  const size_t kept = std::ranges::copy(unread_, raw_.begin()).out - raw_.begin();
  const ssize_t size =
      TEMP_FAILURE_RETRY(read(fileno(file_.get()), &raw_[kept], raw_.size() - kept));
  if (size < 0) CannotRead();
  unread_ = {raw_.data(), kept + size};
  return size > 0;
}

void ByteReader::Recognise() {
  const auto may_start = [&](std::string_view start) {
    return unread_.size() < start.size() && start.starts_with(unread_);
  };
  while ((may_start(kGzipStart) || may_start(kZstdStart) || may_start(kSkippedFrameStart)) &&
         ReadMore()) {
  }
  if (unread_.starts_with(kGzipStart)) unpacker_ = std::make_unique<Gzip>();
  if (unread_.starts_with(kZstdStart) || unread_.starts_with(kSkippedFrameStart)) {
    unpacker_ = std::make_unique<Zstd>();
  }
  if (unpacker_) return plain_.resize(kBufferBytes);
  // A browser may unpack a file and keep its name.
  const auto is_binary = [](unsigned char byte) { return byte < '\t'; };
  const bool is_text = unread_.size() >= kZstdStart.size() &&
                       std::ranges::none_of(unread_.substr(0, 256), is_binary);
  if (HasCompressedName(path_) && !is_text)
    Damaged(ExtensionOf(path_) == ".gz" ? "gzip" : "zstd", 0);
}

std::string_view ByteReader::Next(int64_t lines) {
  if (!std::exchange(recognised_, true)) Recognise();
  if (!unpacker_) {
    if (unread_.empty()) ReadMore();
    return std::exchange(unread_, {});
  }
  while (true) {
    const std::optional<size_t> size = unpacker_->Unpack(unread_, plain_);
    if (!size) Damaged(unpacker_->name(), lines);
    if (*size > 0) return {plain_.data(), *size};
    if (!unread_.empty() || ReadMore()) continue;
    if (!unpacker_->after_member()) Damaged(unpacker_->name(), lines);
    return {};
  }
}

}  // namespace deeppipe
