#include "data/documents/number_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "data/shard_file.h"
#include "runtime/io/checksum.h"
#include "runtime/tensor.h"

namespace deeppipe {
namespace {

struct Header {
  std::array<char, 8> magic = {'D', 'P', 'A', 'R', 'R', 'A', 'Y', '\n'};
  uint32_t version = 1;
  uint32_t width = 0;
};

constexpr int64_t kHeaderBytes = sizeof(Header);
constexpr int64_t kBlockBytes = 4096;
constexpr int64_t kChecksumBytes = sizeof(uint32_t);
// A number is moved as eight bytes whatever its width, so a block has room to spare.
constexpr int64_t kRoomyBlockBytes = kBlockBytes + sizeof(uint64_t);

template <typename T>
std::span<const std::byte> BytesOf(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

// It starts from the block's number, so that blocks cannot change places.
uint32_t BlockChecksum(std::span<const std::byte> bytes, int64_t block) {
  return Crc32(bytes, static_cast<uint32_t>(block));
}

}  // namespace

NumberWriter::NumberWriter(const std::filesystem::path& stem, int width)
    : stem_(stem), width_(width), file_(stem), block_(kRoomyBlockBytes) {
  file_.Write(BytesOf(Header{.width = static_cast<uint32_t>(width)}));
}

void NumberWriter::Add(uint64_t number) {
  std::memcpy(&block_[used_], &number, sizeof(number));
  ++size_;
  if ((used_ += width_) == kBlockBytes) EndBlock();
}

void NumberWriter::EndBlock() {
  const auto bytes = std::span(block_).first(std::exchange(used_, 0));
  const uint32_t own = BlockChecksum(bytes, blocks_++);
  file_.Write(bytes);
  file_.Write(BytesOf(own));
  checksum_ = Crc32(BytesOf(own), checksum_);
}

// With the checksum in the name, a new corpus's files can sit beside those that they replace.
proto::CorpusManifest::File NumberWriter::Finish() && {
  if (used_ > 0) EndBlock();
  file_.Write(BytesOf(checksum_));
  file_.Commit();
  proto::CorpusManifest::File listed;
  listed.set_file(fmt::format("{}.0.{:08x}.shard", stem_.filename().string(), checksum_));
  listed.set_checksum(checksum_);
  listed.set_entries(size_);
  std::filesystem::rename(stem_, stem_.parent_path() / listed.file());
  return listed;
}

NumberFile::NumberFile(const std::filesystem::path& folder,
                       const proto::CorpusManifest::File& listed, int width)
    : path_(folder / listed.file()),
      size_(listed.entries()),
      width_(width),
      file_(MapShard(path_)) {
  Header header;
  uint32_t checksum = 0;
  const auto bytes = static_cast<int64_t>(file_.size());
  if (!file_.Read(0, std::as_writable_bytes(std::span(&header, 1))) ||
      header.magic != Header().magic) {
    Damaged("it is not a file of a corpus");
  }
  CheckShardVersion(path_, header.version, Header().version);
  if (std::cmp_not_equal(header.width, width) || size_ < 1 || size_ > bytes ||
      bytes != kHeaderBytes + size_ * width +
                   (CeilDiv(size_ * width, kBlockBytes) + 1) * kChecksumBytes) {
    Damaged("its size is wrong");
  }
  if (!file_.Read(bytes - kChecksumBytes, std::as_writable_bytes(std::span(&checksum, 1))) ||
      checksum != listed.checksum()) {
    Damaged("it is not the file that the corpus lists");
  }
}

void NumberFile::Read(int64_t first, std::span<uint64_t> numbers) const {
  if (first < 0 || std::ssize(numbers) > size_ - first) Damaged("a document is out of bounds");
  const int64_t per_block = kBlockBytes / width_;
  const uint64_t mask = ~uint64_t{0} >> (64 - 8 * width_);
  std::array<std::byte, kRoomyBlockBytes> buffer = {};
  while (!numbers.empty()) {
    const int64_t block = first / per_block;
    const int64_t held = std::min(per_block, size_ - block * per_block);
    const auto bytes = std::span(buffer).first(held * width_);
    if (!file_.Read(kHeaderBytes + block * (kBlockBytes + kChecksumBytes),
                    std::span(buffer).first(bytes.size() + kChecksumBytes))) {
      Damaged("it is cut off");
    }
    uint32_t checksum = 0;
    std::memcpy(&checksum, &buffer[bytes.size()], sizeof(checksum));
    if (checksum != BlockChecksum(bytes, block))
      Damaged(fmt::format("block {} has changed", block + 1));
    const int64_t count = std::min(std::ssize(numbers), held - first % per_block);
    const std::byte* next = &buffer[first % per_block * width_];
    for (uint64_t& number : numbers.first(count)) {
      std::memcpy(&number, std::exchange(next, next + width_), sizeof(number));
      number &= mask;
    }
    first += count;
    numbers = numbers.subspan(count);
  }
}

void NumberFile::Damaged(const std::string& how) const { RefuseDamagedShard(path_, how); }

}  // namespace deeppipe
