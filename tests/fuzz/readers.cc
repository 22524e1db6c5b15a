#include "tests/fuzz/readers.h"

#include <glog/logging.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "data/corpus_file.h"
#include "data/prepare/pair_reader.h"
#include "engine/input.h"
#include "parallel/plan/validator.h"
#include "parallel/schedule/plan_file.h"
#include "runtime/error.h"
#include "runtime/io/checksum.h"
#include "runtime/io/files.h"
#include "runtime/io/text_proto.h"
#include "store/checkpoint.h"
#include "store/export_format.h"
#include "store/safetensors.h"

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
  return {ConfigJson(manifest)};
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
          {"checkpoint", CheckpointSeeds, ReadCheckpoint},
          {"safetensors", SafetensorsSeeds, ReadSafetensors},
          {"json", ExportedConfigSeeds, ReadExportedConfig},
          {"overrides", ConfigSeeds, ReadOverrides},
          {"plan", PlanSeeds, ReadPlan}};
}

}  // namespace deeppipe
