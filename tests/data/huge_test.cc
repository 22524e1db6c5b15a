// Places past 2^32 tokens. The files are sparse, so only their ends are ever written.
#include <gtest/gtest.h>

#include <fstream>

#include "data/batching/batcher.h"
#include "data/documents/document_writer.h"
#include "data/documents/windows.h"
#include "runtime/io/checksum.h"
#include "tests/support/temp_folder.h"

namespace deeppipe {
namespace {

constexpr int64_t kBlockTokens = 2048;
constexpr int64_t kBlocks = (int64_t{1} << 32) / kBlockTokens + 2;
constexpr int64_t kTokens = kBlocks * kBlockTokens;

// Each token is its block's number modulo 1000. Only the blocks that are read hold any.
proto::CorpusManifest::File WriteTokens(const std::filesystem::path& folder) {
  constexpr int64_t kCheckedOnOpening = (1 << 25) / kBlockTokens;
  std::ofstream file(folder / "tokens.shard", std::ios::binary);
  file.write("DPARRAY\n\1\0\0\0\2\0\0\0", 16);
  for (int64_t block = 0; block < kBlocks; ++block) {
    if (block == kCheckedOnOpening) block = kBlocks - 3;
    const std::vector<uint16_t> tokens(kBlockTokens, block % 1000);
    const uint32_t checksum = Crc32(std::as_bytes(std::span(tokens)), block);
    file.seekp(16 + block * (2 * kBlockTokens + 4));
    file.write(reinterpret_cast<const char*>(tokens.data()), 2 * kBlockTokens);
    file.write(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
  }
  file.write("\0\0\0\0", 4);
  proto::CorpusManifest::File listed;
  listed.set_file("tokens.shard");
  listed.set_entries(kTokens);
  return listed;
}

TEST(HugeCorpusTest, WindowsAndCursorsReachPastTwoToThe32Tokens) {
  const TempFolder folder;
  Windows::Files files;
  *files.Add() = WriteTokens(folder.path());
  NumberWriter ends(folder.path() / "ends", kEndBytes);
  ends.Add(kTokens - 100);
  ends.Add(kTokens);
  *files.Add() = std::move(ends).Finish();
  proto::CorpusInfo info;
  info.set_vocab_size(1000);
  const Windows windows(folder.path(), files, info, 1000);
  ASSERT_EQ(windows.tokens(), kTokens);

  Example last;
  windows.AppendTo(windows.size() - 1, last);
  EXPECT_EQ(last.target, std::vector<int32_t>(100, (kBlocks - 1) % 1000));
  const auto batcher = MakeBatcher(windows, {1000, 1}, 1, {.position = kTokens - 100});
  EXPECT_EQ(batcher->Next().front().tokens.target, last.target);
  EXPECT_EQ(batcher->cursor().epoch, 1);
  EXPECT_EQ(batcher->StepsUntil(2), kTokens / 1000 + 1);
}

}  // namespace
}  // namespace deeppipe
