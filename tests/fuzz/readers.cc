#include "tests/fuzz/readers.h"

#include <glog/logging.h>

#include <array>
#include <cstring>
#include <fstream>
#include <sstream>
#include <utility>

#include "data/corpus_file.h"
#include "data/documents/text_reader.h"
#include "data/documents/token_reader.h"
#include "data/documents/windows.h"
#include "data/model_input.h"
#include "data/prepare/pair_reader.h"
#include "engine/input.h"
#include "model/config.h"
#include "parallel/plan/validator.h"
#include "parallel/schedule/plan_file.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "store/checkpoint.h"
#include "store/export_format.h"
#include "store/safetensors.h"
#include "store/transformers/llama.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;
using Seeds = std::vector<std::string>;
using std::string_literals::operator""s;

fs::path Put(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

// Input is two files with a bar between them, or else one table.
Seeds CorpusSeeds(const fs::path& /*folder*/) {
  const std::string gzipped =
      "\x1F\x8B\x08\0\0\0\0\0\0\x03\x4B\xE4\x4C\xE2\x02\0\xCE\x94\x11\x1A\x04\0\0\0"s;
  return {"\uFEFFBa\u0308r\r\nzwei\u2028drei\n\n|bear\ntwo three", "en\tde\nyes\tja\n", gzipped};
}

void ReadCorpus(const std::string& bytes, const fs::path& folder) {
  const size_t bar = bytes.find('|');
  PairFiles files = {.target = Put(folder / "target", bytes.substr(bar + 1))};
  if (bar == std::string::npos) {
    files.table = Table(files.target, {"de", "en"}, /*target_first=*/false);
  } else {
    files.source = Put(folder / "source", bytes.substr(0, bar));
  }
  PairReader reader(files);
  for (TextPair pair; reader.Next(pair);) {
    const std::string clean = CleanText(pair.target);
    CHECK_EQ(CleanText(clean), clean);
    CHECK_EQ(IsBlank(pair.target), clean.empty());
    CHECK_EQ(clean.find_first_of("\r\n\t"), std::string::npos);
  }
}

constexpr int kVocabSize = 100;

Seeds CorpusFileSeeds(const fs::path& folder) {
  CorpusFileWriter writer({.folder = folder, .vocab_size = kVocabSize});
  writer.Add({.source = {5, 6, 2}, .target = {7, 2}});
  writer.Add({.target = {2}});
  return {ReadFile(folder / std::move(writer).Finish()[0].file(), 1 << 10)};
}

// The manifest is made to agree with the file, so that its checksum does not end every input.
void ReadCorpusFile(const std::string& bytes, const fs::path& folder) {
  constexpr size_t kPairsAt = 16;
  constexpr size_t kIndexAt = 28;
  uint32_t pairs = 0;
  if (bytes.size() >= kIndexAt) std::memcpy(&pairs, &bytes[kPairsAt], sizeof(pairs));
  const std::string index = bytes.substr(0, kIndexAt + pairs * sizeof(IndexEntry));
  proto::CorpusManifest::File listed;
  listed.set_file(Put(folder / "fuzzed.shard", bytes).filename());
  listed.set_pairs(pairs);
  listed.set_checksum(Crc32(std::as_bytes(std::span(index))));
  MappedCorpusFile(folder, listed, kVocabSize).CheckPairs();
}

// The input's first byte chooses the file's name.
Seeds DocumentSeeds(const fs::path& /*folder*/) {
  const std::string packed = "\x28\xB5\x2F\xFD\x20\x03\x19\0\0a\nb"s;
  return {"0\uFEFFone\r\n\ttwo", "1{\"text\": \"a\\n\\u0000\", \"id\": [1]}\n\n{\"text\": \"\"}",
          "2" + packed};
}

void ReadDocumentFile(const std::string& bytes, const fs::path& folder) {
  constexpr std::array kNames = {"a.txt", "a.jsonl", "a.txt.zst"};
  if (bytes.empty()) return;
  bool ended = true;
  ReadDocuments(
      Put(folder / kNames.at(static_cast<unsigned char>(bytes[0]) % kNames.size()),
          bytes.substr(1)),
      [&](const DocumentPart& part) { CHECK_EQ(part.first, std::exchange(ended, part.last)); });
  CHECK(ended);
}

template <typename T>
std::string BytesOf(std::initializer_list<T> numbers) {
  return {reinterpret_cast<const char*>(numbers.begin()), numbers.size() * sizeof(T)};
}

// Input is a file of tokens, and after a bar, its Megatron index.
Seeds TokenSeeds(const fs::path& /*folder*/) {
  const std::string tokens = BytesOf<uint16_t>({5, 6, 2, 7});
  const std::string numpy = "{'descr': '<u2', 'fortran_order': False, 'shape': (4,), }\n";
  return {tokens, BytesOf<int32_t>({20240520, 1, 4}) + std::string(1012, '\0') + tokens,
          "\x93NUMPY\1\0"s + BytesOf({static_cast<uint16_t>(numpy.size())}) + numpy + tokens,
          tokens + "|MMIDIDX\0\0"s + BytesOf<int64_t>({1}) + "\x08" + BytesOf<int64_t>({2, 3}) +
              BytesOf<int32_t>({3, 1}) + BytesOf<int64_t>({0, 6, 0, 1, 2})};
}

proto::CorpusInfo DocumentsInfo() {
  proto::CorpusInfo info;
  info.set_vocab_size(kVocabSize);
  return info;
}

void ReadTokenFile(const std::string& bytes, const fs::path& folder) {
  const size_t bar = bytes.find('|');
  fs::path path = Put(folder / "a.bin", bytes.substr(0, bar));
  if (bar != std::string::npos) path = Put(folder / "a.idx", bytes.substr(bar + 1));
  DocumentWriter writer(folder / "out", DocumentsInfo(), [](uint64_t /*hash*/) {});
  CopyTokens(path, {kVocabSize, 2, 2}, writer);
  CHECK_LE(writer.tokens(), 2 * std::ssize(bytes));
}

// Each byte of the input is a document's end, among ten tokens.
Seeds WindowSeeds(const fs::path& /*folder*/) { return {"\x01\x08\x0A"}; }

void ReadWindows(const std::string& bytes, const fs::path& folder) {
  constexpr int kTokens = 10;
  fs::remove_all(folder / "windows");
  fs::create_directory(folder / "windows");
  NumberWriter tokens(folder / "windows/tokens", 2);
  NumberWriter ends(folder / "windows/ends", kEndBytes);
  for (int token = 0; token < kTokens; ++token) tokens.Add(token);
  for (const char end : bytes) ends.Add(static_cast<unsigned char>(end));
  Windows::Files files;
  *files.Add() = std::move(tokens).Finish();
  *files.Add() = std::move(ends).Finish();
  const Windows windows(folder / "windows", files, DocumentsInfo(), 3);
  Example all;
  for (int64_t i = 0; i < windows.size(); ++i) windows.AppendTo(i, all);
  CHECK_EQ(std::ssize(all.target), kTokens);
}

Seeds IdSeeds(const fs::path& /*folder*/) { return {"\uFEFF1 2\t99\r\n\n7"}; }

void ReadIds(const std::string& bytes, const fs::path& folder) {
  for (const std::vector<int32_t>& line : ReadIdLines(Put(folder / "ids", bytes), kVocabSize)) {
    for (const int32_t id : line) CHECK(id >= 0 && id < kVocabSize);
  }
}

Seeds LlamaConfigSeeds(const fs::path& /*folder*/) {
  nlohmann::ordered_json config = transformers::LlamaConfig({}, transformers::kFamilies[0]);
  config.update({{"vocab_size", kVocabSize}, {"eos_token_id", {2, 3}}});
  return {config.dump()};
}

void ReadLlamaConfig(const std::string& bytes, const fs::path& folder) {
  transformers::ReadLlamaFolder(Put(folder / "config.json", bytes).parent_path());
}

constexpr int kTensorSize = 4;

// Input is a manifest's message, and its header is added. The rank file holds zeros.
Seeds CheckpointSeeds(const fs::path& /*folder*/) {
  const std::vector<float> zeros(kTensorSize / 2);
  proto::Manifest manifest;
  proto::RankFile& rank_file = *manifest.add_rank_files();
  rank_file.set_bytes(sizeof(float) * kTensorSize * std::size(kFields));
  for (const int first : {0, kTensorSize / 2}) {
    proto::Piece& piece = *rank_file.add_pieces();
    piece.set_name("w");
    piece.set_first(first);
    piece.set_count(std::ssize(zeros));
    piece.set_offset(first);
    piece.mutable_crc32()->Resize(std::size(kFields), Crc32(std::as_bytes(std::span(zeros))));
  }
  return {manifest.SerializeAsString()};
}

void ReadCheckpoint(const std::string& bytes, const fs::path& folder) {
  const std::string checked = "\1\0\0\0"s + bytes;
  const uint32_t checksum = Crc32(std::as_bytes(std::span(checked)));
  Put(folder / "manifest.bin",
      "dpipeckp" + std::string(reinterpret_cast<const char*>(&checksum), sizeof(checksum)) +
          checked);
  Put(RankFilePath(folder, 0), std::string(sizeof(float) * kTensorSize * std::size(kFields), '\0'));
  std::vector<float> values(kTensorSize);
  try {
    CheckpointReader reader(folder);
    for (const Field field : kFields) reader.Read("w", field, 0, values);
  } catch (const DamagedCheckpoint& damage) {
    throw UserError("{}", damage.what());
  }
}

const NamedShape kTensor = {.name = "w", .shape = {2, kTensorSize / 2}};

Seeds SafetensorsSeeds(const fs::path& folder) {
  SafetensorsWriter writer(folder / "seed", {&kTensor, 1});
  writer.Append(std::vector<std::byte>(sizeof(float) * kTensorSize));
  writer.Commit();
  return {ReadFile(folder / "seed", 1 << 10)};
}

void ReadSafetensors(const std::string& bytes, const fs::path& folder) {
  CHECK_EQ(std::ssize(SafetensorsReader(Put(folder / "model", bytes)).Read(kTensor)), kTensorSize);
}

Seeds ExportedConfigSeeds(const fs::path& /*folder*/) {
  proto::Manifest manifest;
  manifest.mutable_corpus()->add_target_languages()->set_tag_id(4);
  return {ConfigJson(manifest).dump()};
}

void ReadExportedConfig(const std::string& bytes, const fs::path& folder) {
  ReadExportedModel(Put(folder / "config.json", bytes).parent_path());
}

// Input is a config file, and then overrides, each after a bar.
Seeds ConfigSeeds(const fs::path& /*folder*/) {
  return {
      "format_version: 1 model { hidden: 8 norm: \"pre_ln\" } # deep\r\n"
      "train { epochs: 2 } pipeline { partition: [1, 2] plan: 'a' }",
      "|optimizer.lr=1e-3|pipeline.partition=3,4|model.norm=rezero|train.save=false"};
}

void ReadOverrides(const std::string& bytes, const fs::path& folder) {
  std::istringstream parts(bytes);
  std::string file;
  std::getline(parts, file, '|');
  std::vector<std::string> overrides;
  for (std::string part; std::getline(parts, part, '|');) overrides.push_back(part);
  const proto::Config config = ReadConfig(Put(folder / "config", file), overrides);
  CheckModel(config.model());
  proto::Config again;
  try {
    MergeText(ToText(config), "the printed config", again);
  } catch (const UserError& error) {
    LOG(FATAL) << error.what();
  }
  CHECK_EQ(again.SerializeAsString(), config.SerializeAsString());
}

// Input is a plan for four units, two ranks and two micro-batches.
Seeds PlanSeeds(const fs::path& /*folder*/) {
  const auto rank = [](int stage, std::initializer_list<const char*> kinds) {
    std::string actions;
    for (const char* kind : kinds) {
      for (const int microbatch : {0, 1}) {
        actions +=
            fmt::format("actions{{kind:{} stage:{} microbatch:{}}}", kind, stage, microbatch);
      }
    }
    return "ranks{" + actions + "}";
  };
  return {
      "stages{rank:0}stages{rank:1}recompute:true " + rank(0, {"F", "BW"}) + rank(1, {"F", "BW"}),
      "microbatches:2 stages{units:1 rank:1}stages{units:3}" + rank(1, {"F", "B", "W"}) +
          rank(0, {"F", "BW"})};
}

void ReadPlan(const std::string& bytes, const fs::path& folder) {
  constexpr int kUnits = 4;
  const Unit unit = {.forward_seconds = 1, .activation_bytes = 256, .boundary_bytes = 256};
  Chain chain = {.units = std::vector(kUnits, unit)};
  chain.units.front().uses_tied = true;
  chain.units.back().tied_bytes = 256;
  proto::PipelineConfig pipeline;
  pipeline.set_plan(Put(folder / "plan", bytes));
  const Fault fault = FindPlanFault(ReadPlanFile(chain, {.ranks = 2}, pipeline, 2), kUnits);
  CHECK(!fault) << *fault;
}

}  // namespace

std::vector<FuzzedReader> FuzzedReaders() {
  return {{"corpus", CorpusSeeds, ReadCorpus},
          {"corpus_file", CorpusFileSeeds, ReadCorpusFile},
          {"documents", DocumentSeeds, ReadDocumentFile},
          {"tokens", TokenSeeds, ReadTokenFile},
          {"windows", WindowSeeds, ReadWindows},
          {"ids", IdSeeds, ReadIds},
          {"llama", LlamaConfigSeeds, ReadLlamaConfig},
          {"checkpoint", CheckpointSeeds, ReadCheckpoint},
          {"safetensors", SafetensorsSeeds, ReadSafetensors},
          {"json", ExportedConfigSeeds, ReadExportedConfig},
          {"overrides", ConfigSeeds, ReadOverrides},
          {"plan", PlanSeeds, ReadPlan}};
}

}  // namespace deeppipe
